"""What the kernel says of this process's threads, whether or not Python knows them."""

from __future__ import annotations

import contextlib
from posix import O_RDONLY, close, getpid, listdir, open, read  # Not os's, which a test may mock.
from time import monotonic, sleep

MONITOR_NAME = b"disttest-probe"
# These keep a tensor, or stay inside torch, for a moment after the program has moved on.
_LATE_THREADS = (b"pt_gloo", b"gloo", MONITOR_NAME)
_PATIENCE = 1.0
_TASKS = "/proc/self/task"
_PAUSE = 1e-4


def wait_for_late_threads() -> None:
    """Waits, for a second at most, until gloo's threads and the monitor are asleep."""
    deadline = monotonic() + _PATIENCE
    while any(map(_runs, listdir(_TASKS))) and monotonic() < deadline:
        sleep(_PAUSE)


def main_thread_runs() -> bool:
    """Whether it is on a core, or waits for one."""
    return _runs(str(getpid()), names=(b"",))


def _runs(thread: str, names: tuple[bytes, ...] = _LATE_THREADS) -> bool:
    """The read lets go of the GIL, so a thread that waits for that counts as running."""
    with contextlib.suppress(OSError):
        descriptor = open(f"{_TASKS}/{thread}/stat", O_RDONLY)
        try:
            name, _, fields = read(descriptor, 64).partition(b"(")[2].rpartition(b") ")
        finally:
            close(descriptor)
        return name.startswith(names) and fields.startswith((b"R", b"D"))
    return False
