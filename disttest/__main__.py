"""`python -m disttest`."""

import sys

from disttest._launcher.main import main

if __name__ == "__main__":
    sys.exit(main())
