"""The main program of //tools:launcher and of every dist_py_test target."""

import sys

from disttest._launcher.main import main

if __name__ == "__main__":
    sys.exit(main())
