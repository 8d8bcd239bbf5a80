"""Marks that show which temporary folder and which processes belong to a run that is dead.

A run holds a lock on its folder, which the kernel drops however the run ends. No process id is
recorded, since ids are reused, and differ between namespaces.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
from pathlib import Path

from disttest._platform import process_table, processes

VARIABLE = "DISTTEST_RUN_IDS"
_RECORD = "run-id"
_MFD_CLOEXEC = 1
_locks: dict[Path, int] = {}
_marks: dict[Path, tuple[str, mmap.mmap]] = {}


def mark(folder: Path) -> None:
    """Marks the folder as in use while this process lives, and its new descendants as the run's."""
    run_id = f"disttest-{os.urandom(16).hex()}"
    # A folder with no record is never taken for a dead run's.
    with contextlib.suppress(OSError, ValueError):
        _locks[folder] = lock = _open(folder)
        fcntl.flock(lock, fcntl.LOCK_EX)
        # /proc shows the variable only after an exec, so a plain fork is known by this mapping.
        with open(processes.libc.memfd_create(run_id.encode(), _MFD_CLOEXEC), "wb") as memory:
            memory.truncate(1)
            _marks[folder] = run_id, mmap.mmap(memory.fileno(), 1)
        # A run inside a test keeps the id of the outer run too.
        os.environ[VARIABLE] = f"{os.environ.get(VARIABLE, '')} {run_id}".lstrip()
        (folder / _RECORD).write_text(f"{run_id} {_lock_identity(lock)}")


def release(folder: Path) -> None:
    """Undoes `mark`, since a program that calls pytest.main lives on."""
    if folder in _marks:
        run_id, mapping = _marks.pop(folder)
        mapping.close()
        if others := os.environ.pop(VARIABLE, "").replace(run_id, "").strip():
            os.environ[VARIABLE] = others
    if folder in _locks:
        os.close(_locks.pop(folder))


def end_if_dead(folder: Path) -> bool:
    """Kills the processes of the folder's run, if that is a dead one of this user and host."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := _open(folder))
        if os.fstat(lock).st_uid == os.geteuid():
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            run_id, identity = (folder / _RECORD).read_text().split()
            return identity == _lock_identity(lock) and process_table.kill_marked(VARIABLE, run_id)
    return False


def _lock_identity(lock: int) -> str:
    """Another host, another mount of a network folder, or a copy would not see the lock."""
    boot, status = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.fstat(lock)
    return f"{boot}:{status.st_dev}:{status.st_ino}"


def _open(folder: Path) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _drop_locks() -> None:
    """A fork that outlives the run must not make it look alive."""
    while _locks:
        os.close(_locks.popitem()[1])


os.register_at_fork(after_in_child=_drop_locks)
