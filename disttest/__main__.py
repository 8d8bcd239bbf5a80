"""`python -m disttest`."""

import sys

from disttest._launcher.entry import main

if __name__ == "__main__":
    sys.exit(main())
