"""Facts about other processes. psutil is imported on first use, which most runs never come to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

HOLDER_NAME = "disttest-holder"
# These remove what their clients left in /dev/shm, and exit, soon after the last client has gone.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def _ask(pid: int, question: Callable[[Any], Any], if_gone: Any) -> Any:
    import psutil

    with contextlib.suppress(psutil.Error):
        return question(psutil.Process(pid))
    return if_gone


def is_holder(pid: int) -> bool:
    """Whether it only keeps libraries imported, and so runs none of a test's code."""
    return bool(_ask(pid, lambda process: process.name() == HOLDER_NAME, False))


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped it."""
    return _status(pid) in ("stopped", "tracing-stop")


def is_cleaner(pid: int) -> bool:
    return any(name in " ".join(command_line(pid)) for name in _CLEANERS)


def cpu_seconds_below() -> float:
    """What the living descendants of this process have used."""
    return float(sum(_ask(pid, lambda it: sum(it.cpu_times()[:2]), 0) for pid in _descendants()))


def is_any_runnable_below() -> bool:
    """Whether a descendant of this process is running, or waits only for a CPU or the disk."""
    return any(_status(pid) in ("running", "disk-sleep") for pid in _descendants())


def command_line(pid: int) -> list[str]:
    return list(_ask(pid, lambda process: process.cmdline(), ()))


def ancestors() -> list[int]:
    """This process's parent, and so on up."""
    return [each.pid for each in _ask(os.getpid(), lambda process: process.parents(), ())]


def children_of(parents: Collection[int]) -> set[int]:
    import psutil

    return {pid for pid in psutil.pids() if _ask(pid, psutil.Process.ppid, None) in parents}


def helpers_of(parents: Collection[int]) -> set[int]:
    """Their live children, other than themselves and those that only clean up."""
    children = children_of(parents).difference(parents)
    return {pid for pid in children if _status(pid) != "zombie" and not is_cleaner(pid)}


def kill_marked(variable: str, mark: str) -> bool:
    """Kills those with the mark in that variable or as a memfd's name, and their descendants.

    Returns False, and kills none, if this process is one of them or cannot trust /proc.
    """
    import psutil

    if os.readlink("/proc/self") != str(os.getpid()):  # The ids are of another namespace.
        return False
    seen: set[psutil.Process] = set()
    while True:  # One may fork just before it is killed.
        found = set()
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)  # Its `kill` spares a later owner of the id.
                if mark in process.environ().get(variable, "").split() or _maps_memfd(pid, mark):
                    found |= {process, *process.children(recursive=True)}
        if psutil.Process() in found:
            return False
        if found <= seen:
            return True
        for process in found - seen:
            with contextlib.suppress(psutil.Error):
                if not is_cleaner(process.pid):
                    process.kill()
        seen |= found


def _maps_memfd(pid: int, name: str) -> bool:
    # psutil's memory_maps has the kernel count every page.
    return f"/memfd:{name} ".encode() in Path(f"/proc/{pid}/maps").read_bytes()


def sockets_of(pid: int, kind: str = "all") -> set[Any]:
    return set(_ask(pid, lambda process: process.net_connections(kind), ()))


def any_listens_on(pids: Iterable[int], port: int) -> bool:
    sockets = (each for pid in pids for each in sockets_of(pid, "tcp"))
    return any(each.status == "LISTEN" and each.laddr.port == port for each in sockets)


def _descendants() -> list[int]:
    family = _ask(os.getpid(), lambda process: process.children(recursive=True), ())
    return [each.pid for each in family]


def _status(pid: int) -> str:
    return str(_ask(pid, lambda process: process.status(), "zombie"))
