"""Gives a host's first process, which forks all its ranks, the CPUs of the host's other tasks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection


def use_cpus(cpus: Collection[int]) -> None:
    """Affinity is inherited, but belongs to a thread: the zygotes that run already need it too."""
    if os.sched_getaffinity(0) == set(cpus):
        return
    done: set[int] = set()
    while threads := _threads() - done:  # One that was not yet done may have started another.
        for thread in threads:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.sched_setaffinity(thread, cpus)
        done |= threads


def _threads() -> set[int]:
    """Those of this process and of its descendants."""
    import psutil

    found: set[int] = set()
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            found.update(thread.id for thread in process.threads())
    return found
