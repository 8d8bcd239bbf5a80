"""Tells which of a rank's threads might yet issue a call, and which wait only for each other."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from types import FrameType
from typing import NamedTuple

from disttest._platform import frames
from disttest._rank.reach import Reach

# Threads that only ever serve another one, although they hold tensors or run torch's code.
_HELPERS = (
    ("multiprocessing/queues.py", "_feed"),
    ("tqdm/_monitor.py", "run"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
)
# That of torch's test harness, which other projects have copied.
_HARNESS_LISTENER = "MultiProcessTestCase._event_listener"
_POOL_WORKER = ("concurrent/futures/thread.py", "_worker")


class ThreadWait(NamedTuple):
    """A thread's wait for something that only another thread of the process can do."""

    awaited: object
    """The condition, the queue or the thread."""
    timeout: float | None


class Threads:
    """A rank's threads at one moment, by their ids."""

    def __init__(self, stacks: Mapping[int, FrameType], waiting: Collection[int]) -> None:
        """`waiting` has those that wait for other ranks. The main thread need not be given."""
        self._stacks = stacks
        self._waiting = waiting
        self._reaches: dict[int, Reach] = {}
        self._parked = {
            thread: found.awaited
            for thread, frame in stacks.items()
            if (found := thread_wait(frame)) and found.timeout is None
        }
        self._free = [
            thread
            for thread, frame in stacks.items()
            if thread not in self._parked and thread not in waiting and not is_helper(frame)
        ]
        for waker in self._free:  # The list grows meanwhile.
            woken = [each for each, thing in self._parked.items() if self._reach(waker).has(thing)]
            self._free.extend(woken)
            for thread in woken:
                del self._parked[thread]

    @property
    def any_parked(self) -> bool:
        return bool(self._parked)

    def may_yet_call(self) -> list[int]:
        """Those that can go on without the other ranks, and can get to torch."""
        return [
            thread
            for thread in self._free
            if not is_helper(self._stacks[thread]) and self._reach(thread).may_communicate()
        ]

    def ends_only_with_peers(self, awaited: object) -> bool:
        """Whether that is up to a thread which waits for other ranks, and to no free one."""
        if any(self._reach(thread).has(awaited) for thread in self._free):
            return False
        return any(self._reach(thread).has(awaited) for thread in self._waiting)

    def _reach(self, thread: int) -> Reach:
        if thread not in self._reaches:
            self._reaches[thread] = Reach(self._stacks[thread])
        return self._reaches[thread]


def thread_wait(frame: FrameType) -> ThreadWait | None:
    """Reads a thread's innermost frame. None also if the thread has been woken but has not run."""
    if is_idle_in_pool(frame):
        return ThreadWait(frame.f_locals["work_queue"], None)
    if frame.f_code.co_filename != threading.__file__:
        return None
    names = frame.f_locals
    owner, timeout = names.get("self"), names.get("timeout")
    if frame.f_code.co_name in ("join", "_wait_for_tstate_lock"):
        return ThreadWait(owner, None if timeout == -1 else timeout)
    if frame.f_code.co_name == "wait" and names.get("waiter") in list(
        getattr(owner, "_waiters", ())
    ):
        return ThreadWait(owner, timeout)
    return None


def is_idle_in_pool(frame: FrameType) -> bool:
    names = frame.f_locals if _is_at(frame, _POOL_WORKER) else {}
    return "work_queue" in names and names["work_queue"].empty() and not names.get("work_item")


def _is_at(frame: FrameType, place: tuple[str, str]) -> bool:
    return frame.f_code.co_name == place[1] and frame.f_code.co_filename.endswith(place[0])


def is_helper(innermost: FrameType) -> bool:
    return any(
        frame.f_code.co_qualname == _HARNESS_LISTENER or any(_is_at(frame, at) for at in _HELPERS)
        for frame in frames.outward(innermost)
    )
