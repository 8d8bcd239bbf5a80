"""Linux's means of making sure that no process outlives the run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator

from disttest._platform import descriptors, process_table

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
UNKNOWN_SIGNAL = -signal.NSIG
"""The exit code of a process that is not our child, and that left no word of how it ended."""
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_PR_SET_CHILD_SUBREAPER = 36
_CLEANER_PATIENCE = 3.0

libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent dies."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def name_this_thread(name: bytes) -> None:
    libc.prctl(_PR_SET_NAME, name, 0, 0, 0)


@contextlib.contextmanager
def named_as_holder() -> Iterator[None]:
    """Names this process so that `process_table` knows it. A child leaves the block at once."""
    libc.prctl(_PR_GET_NAME, before := ctypes.create_string_buffer(16), 0, 0, 0)
    name_this_thread(process_table.HOLDER_NAME.encode())
    try:
        yield
    finally:
        name_this_thread(before.value)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    libc.fflush(None)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Discards what this process writes to stdout and stderr."""
    flush_output()
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    descriptors.move(dict.fromkeys(saved, os.open(os.devnull, os.O_WRONLY)))
    try:
        yield
    finally:
        flush_output()
        descriptors.move(saved)


def describe_exit(code: int) -> str:
    """The code is negative for a signal."""
    if code >= 0:
        return f"exited with code {code}"
    if code == UNKNOWN_SIGNAL:
        return "killed by a signal that left no trace, such as SIGKILL,"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"


def reap() -> Iterator[tuple[int, int]]:
    """The id and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def end_children(pids: Iterable[int]) -> list[int]:
    """Kills and reaps those that this process may signal, and returns them."""
    killed = []
    for pid in pids:
        with contextlib.suppress(PermissionError):
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)
    for pid in killed:
        os.waitpid(pid, 0)
    return killed


def end_descendants(spared: Collection[int] = ()) -> None:
    """For a process that adopts orphans: each round's kills hand it the next generation."""
    patience = time.monotonic() + _CLEANER_PATIENCE
    while has_children():
        children = process_table.children_of([os.getpid()]).difference(spared)
        is_patient = time.monotonic() < patience
        cleaners = set(filter(process_table.is_cleaner, children)) if is_patient else set()
        killed = end_children(children - cleaners)
        if not killed and not cleaners:
            return
        if not killed:
            time.sleep(0.01)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
