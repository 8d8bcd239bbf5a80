"""The disttest command, for `bazel run //tools:launcher`."""

import os
import sys

from disttest._launcher.main import main

if __name__ == "__main__":
    # Bazel starts a program in its runfiles, but the user's paths start where the user is.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    sys.exit(main())
