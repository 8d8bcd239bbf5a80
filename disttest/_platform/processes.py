"""Linux's means of making sure that no process outlives the run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# These remove what their clients left in /dev/shm, and exit, soon after the last client has gone.
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_CLEANER_PATIENCE = 3.0

libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent dies."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    libc.fflush(None)


def describe_exit(code: int) -> str:
    """The code is negative for a signal."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"


def state_of(pid: int) -> str | None:
    """The letter by which the kernel describes it, such as T for stopped."""
    fields = _status_fields(pid)
    return fields[0] if fields else None


def reap() -> Iterator[tuple[int, int]]:
    """The id and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def end_descendants() -> None:
    """For a process that adopts orphans: each round's kills hand it the next generation."""
    patience = time.monotonic() + _CLEANER_PATIENCE
    while _has_children():
        children = _children()
        cleaners = set(filter(_is_cleaner, children)) if time.monotonic() < patience else set()
        killed = []
        for pid in set(children) - cleaners:
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
        for pid in killed:
            os.waitpid(pid, 0)
        if not killed and not cleaners:
            return
        if not killed:
            time.sleep(0.01)


def _is_cleaner(pid: int) -> bool:
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return any(name in command for name in _CLEANERS)
    return False


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    me = str(os.getpid())
    everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in everyone if _status_fields(pid)[1:2] == [me]]


def _status_fields(pid: int) -> list[str]:
    try:
        text = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return []
    # The command's name comes before these, and may hold anything.
    return text.rpartition(b")")[2].decode().split()
