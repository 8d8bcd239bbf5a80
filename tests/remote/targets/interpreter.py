"""Passes where the only Python is the one among the action's inputs."""

import os
import shutil
import sqlite3  # noqa: F401 (this and ssl need libraries that lie beside the interpreter)
import ssl  # noqa: F401
import sys

assert shutil.which("python3") is None
assert os.path.samefile(sys.prefix, os.path.join(os.environ["RUNFILES_DIR"], "locked_python/env"))
