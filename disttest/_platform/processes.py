"""Linux's means of making sure that no process outlives the run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_PR_SET_CHILD_SUBREAPER = 36
_HOLDER_NAME = b"disttest-holder"
# These remove what their clients left in /dev/shm, and exit, soon after the last client has gone.
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_CLEANER_PATIENCE = 3.0

libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent dies."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


@contextlib.contextmanager
def named_as_holder() -> Iterator[None]:
    """For `is_holder`. A child gets the old name back when it leaves the block."""
    libc.prctl(_PR_GET_NAME, before := ctypes.create_string_buffer(16), 0, 0, 0)
    libc.prctl(_PR_SET_NAME, _HOLDER_NAME, 0, 0, 0)
    try:
        yield
    finally:
        libc.prctl(_PR_SET_NAME, before, 0, 0, 0)


def is_holder(pid: int) -> bool:
    """Whether it only keeps libraries imported, and so runs none of a test's code."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_bytes().strip() == _HOLDER_NAME
    return False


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


def is_stopped(pid: int) -> bool:
    """By a signal or by a debugger."""
    return _status_fields(pid)[:1] in (["T"], ["t"])


def ancestors() -> Iterator[tuple[int, list[str]]]:
    """The id and the command line of each, from this process's parent on."""
    pid = os.getppid()
    with contextlib.suppress(OSError, IndexError):
        while pid > 0:
            yield pid, os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            pid = int(_status_fields(pid)[1])


def helpers_of(parents: Collection[int]) -> list[int]:
    """Their live children, other than themselves and those that only clean up."""
    children = set(_children(parents)) - set(parents)
    return [pid for pid in children if _status_fields(pid)[:1] != ["Z"] and not _is_cleaner(pid)]


def any_listens_on(pids: Iterable[int], port: int) -> bool:
    sockets = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows = [line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:]]
            listening = (row for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}"))
            sockets |= {f"socket:[{row[9]}]" for row in listening}
    return any(not sockets.isdisjoint(sockets_of(pid)) for pid in pids)


def sockets_of(pid: int) -> set[str]:
    targets = set()
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            targets.add(os.readlink(link))
    return {target for target in targets if target.startswith("socket:")}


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


def end_descendants() -> None:
    """For a process that adopts orphans: each round's kills hand it the next generation."""
    patience = time.monotonic() + _CLEANER_PATIENCE
    while has_children():
        children = _children([os.getpid()])
        cleaners = set(filter(_is_cleaner, children)) if time.monotonic() < patience else set()
        killed = end_children(set(children) - cleaners)
        if not killed and not cleaners:
            return
        if not killed:
            time.sleep(0.01)


def _is_cleaner(pid: int) -> bool:
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return any(name in command for name in _CLEANERS)
    return False


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children(parents: Collection[int]) -> list[int]:
    wanted = [[str(pid)] for pid in parents]
    everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in everyone if _status_fields(pid)[1:2] in wanted]


def _status_fields(pid: int) -> list[str]:
    try:
        text = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return []
    # The command's name comes before these, and may hold anything.
    return text.rpartition(b")")[2].decode().split()
