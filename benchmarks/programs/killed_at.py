"""killed_at.py STATE SCRIPT FOLDER: a rank that kills its job when FOLDER looks like STATE.

It sends SIGKILL to its process group, so it must be started in one that has only the job.
"""

import contextlib
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

_CHANGES = {"mkdir", "open", "write", "flush", "close", "rename", "replace", "unlink"}
_CHANGES |= {"serialize_file", "_open_zipfile_writer"}


def listing(folder):
    return {str(path.relative_to(folder)): described(path) for path in Path(folder).rglob("*")}


def described(path):
    """A shard's bytes. Other files may hold a path or a time, so only whether they are empty."""
    if path.suffix == ".distcp":
        return path.read_bytes()
    return path.is_file() and not path.stat().st_size


def kill_if_there():
    with contextlib.suppress(FileNotFoundError):
        if listing(folder) == wanted:
            os.killpg(0, signal.SIGKILL)


def watch(frame, event, function):
    name = frame.f_code.co_name if event in ("call", "return") else function.__name__
    if name in _CHANGES:
        kill_if_there()
    is_save = (event, name) == ("call", "_open_zipfile_writer")  # It raises no audit event.
    if is_save and isinstance(file := frame.f_locals["name_or_buffer"], str | Path):
        let_others_go_first(file)


def audit(event, arguments):
    if event in ("os.mkdir", "open") and str(arguments[0]).startswith(folder):
        sys.setprofile(watch)
        threading.setprofile(watch)
        if event == "open" and arguments[2] & os.O_TRUNC:
            let_others_go_first(arguments[0])


def let_others_go_first(file):
    """If the file that this rank is about to write is as it should be."""
    path = Path(file)
    if (described(path) if path.exists() else None) == wanted.get(os.path.relpath(path, folder)):
        time.sleep(2)
        kill_if_there()


if __name__ == "__main__":
    wanted, sys.argv = listing(sys.argv[1]), sys.argv[2:]
    folder = sys.argv[1]
    sys.addaudithook(audit)
    runpy.run_path(sys.argv[0], run_name="__main__")
