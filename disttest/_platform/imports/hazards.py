"""Tells whether an import has left something behind that a fork would lose, or wrongly share."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path

from disttest._platform import processes

# These are started again after a fork. The first is pyarrow's, and so is behind pandas.
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_STATELESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/zero")


class ProcessState:
    """What this process has now, to be compared with what it has after an import."""

    def __init__(self) -> None:
        self._threads = _threads()
        self._had_children = processes.has_children()
        self._files = _open_files()
        self._handlers = _signal_handlers()
        self._streams = (sys.stdout, sys.stderr)
        self._folder = os.getcwd()

    def has_new_thread(self) -> bool:
        if _threads() <= self._threads:
            return False
        # Some pools, such as OpenBLAS's, end at a fork and start again when they are needed.
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        return not _threads() <= self._threads

    def hazard(self) -> str | None:
        """Words that go on from the library's name."""
        if self.has_new_thread():
            return "starts a thread"
        if processes.has_children() and not self._had_children:
            return "starts a process"
        if opened := _open_files() - self._files:
            return f"keeps {min(opened)[1]} open"
        if _signal_handlers() != self._handlers:
            return "sets a signal handler"
        if (sys.stdout, sys.stderr) != self._streams:
            return "replaces sys.stdout or sys.stderr"
        if os.getcwd() != self._folder:
            return "changes the current folder"
        return None


def _threads() -> set[str]:
    """Also those of compiled code. CUDA's driver has some, whoever starts it."""
    found = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text("utf-8", "replace").strip() not in _FORK_SAFE_THREADS:
                found.add(task.name)
    return found


def _open_files() -> set[tuple[str, str]]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target not in _STATELESS_FILES:
                found.add((fd, target if target.startswith("/") else "a socket or pipe"))
    return found


def _signal_handlers() -> list[object]:
    return [signal.getsignal(number) for number in signal.Signals]
