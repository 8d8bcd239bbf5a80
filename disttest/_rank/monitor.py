"""A thread that tells the controller what the rank's main thread is doing."""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from resource import RUSAGE_SELF, getrusage
from types import FrameType

from disttest._platform import frames, torch_private
from disttest._protocol import events
from disttest._protocol.calls import NEW_GROUP, Call, Group
from disttest._protocol.channel import Channel
from disttest._protocol.journal import Journal
from disttest._rank.observer import Observer

# Threads that only ever serve another one, as the end of a file's path and a function in it.
_SERVANTS = (
    ("multiprocessing/queues.py", "_feed"),
    ("tqdm/_monitor.py", "run"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("torch/testing/_internal/common_distributed.py", "_event_listener"),
)
_IDLE_POOL_WORKER = ("concurrent/futures/thread.py", "_worker")


def _is_at(frame: FrameType, place: tuple[str, str]) -> bool:
    return frame.f_code.co_name == place[1] and frame.f_code.co_filename.endswith(place[0])


def _is_servant(innermost: FrameType) -> bool:
    return _is_at(innermost, _IDLE_POOL_WORKER) or any(
        _is_at(frame, place) for frame in frames.outward(innermost) for place in _SERVANTS
    )


class Monitor:
    def __init__(
        self, observer: Observer, journal: Journal, send: Callable[[object], None], size: int
    ) -> None:
        self._observer = observer
        self._journal = journal
        self._send = send
        self._size = size
        self._main = threading.get_ident()
        self._own: int | None = None
        self._drains_gpu = False

    def start(self, probe: Channel) -> None:
        # Not a threading.Thread, which a test that lists or joins its threads would find.
        self._own = _thread.start_new_thread(self._answer, (probe,))

    @contextlib.contextmanager
    def draining_gpu(self) -> Iterator[None]:
        self._drains_gpu = True
        try:
            yield
        finally:
            self._drains_gpu = False

    def has_other_threads(self) -> bool:
        """Whether anything but the main thread might yet issue a collective."""
        return bool(torch_private.rpc_is_running()) or any(
            thread not in (self._main, self._own) and not _is_servant(frame)
            for thread, frame in sys._current_frames().items()
        )

    def _answer(self, probe: Channel) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while probe.receive() is not None:
            try:
                self._send(self._look())
            except Exception:  # A test's mock is in the way. This answer rules out a deadlock.
                self._send(events.ProbeReply(self._journal.length, other_threads=True))

    def _look(self) -> events.ProbeReply:
        length = self._journal.length
        frame = sys._current_frames()[self._main]
        wait = self._observer.wait_at(frame)
        alarm = signal.getitimer(signal.ITIMER_REAL)[0]
        limits = [limit for limit in (wait and wait.timeout, alarm) if limit]
        return events.ProbeReply(
            journal_length=length,
            site=frames.site_of(frame),
            waits_for=wait.position if wait else None,
            waits_in_torch=wait.inside_call if wait else torch_private.may_wait_natively(frame),
            creates=self._rendezvous(frame),
            drains_gpu=self._drains_gpu,
            timeout=min(limits, default=None),
            group_timeouts=torch_private.group_timeouts() or {},
            other_threads=self.has_other_threads(),
            saw_error=self._observer.saw_error,
            cpu_seconds=sum(getrusage(RUSAGE_SELF)[:2]),
        )

    def _rendezvous(self, frame: FrameType) -> Call | None:
        if (creation := torch_private.group_in_creation(frame)) is None:
            return None
        name, members, size, timeout = creation
        if not members and size != self._size:
            return None
        group = Group(name, members or tuple(range(size)), "", is_default=not members)
        operation = NEW_GROUP if members else "init_process_group"
        return Call(operation, NEW_GROUP, group, frames.site_of(frame), timeout=timeout)
