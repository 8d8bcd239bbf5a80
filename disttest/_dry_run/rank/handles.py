"""Records where a rank would wait. Its calls are all over at once, so it never does."""

from __future__ import annotations

import datetime
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from disttest._dry_run.messages import Limitation, Mark
from disttest._dry_run.rank.local_journal import LocalJournal
from disttest._dry_run.rank.unknown import UnknownValue
from disttest._platform import frames, torch_dry_run, torch_private, torch_training
from disttest._trace.calls import Call

__tracebackhide__ = True

# A test that sets a shorter limit than this may well be waiting for the timeout error.
SHORT_TIMEOUT = 60.0
_DEEPEST_HOOK = 8


class _Thread(threading.local):
    """What one thread is in the middle of."""

    callbacks = 0
    """On a real backend a future's callback runs in another thread."""


class Handles:
    """The calls that nothing has waited for yet, and the wrappers of all the ways to do so."""

    def __init__(self, journal: LocalJournal) -> None:
        self._journal = journal
        self._open: dict[int, bool] = {}
        """By position, whether the call has a short timeout."""
        self._positions = weakref.WeakKeyDictionary[object, tuple[int, ...]]()
        """For handles, their futures, and the storages that functional collectives write to."""
        self._calls = weakref.WeakKeyDictionary[object, Call]()
        self._thread = _Thread()
        self._main = threading.get_ident()

    def install(self) -> bool:
        wrap = torch_private.wrap_method
        done = [
            wrap("Work", "wait", self._waiting),
            wrap("Future", "wait", self._waiting),
            wrap("Work", "is_completed", self._polling),
            wrap("Future", "done", self._polling),
            wrap("Work", "get_future", self._getting_future),
            wrap("Future", "then", self._calling_back),
            wrap("Future", "add_done_callback", self._calling_back),
            wrap("Work", "_source_rank", self._telling_sender),
            torch_training.wrap_collect_all(self._collecting),
            torch_dry_run.on_functional_wait(self._wait_for_tensor),
            torch_dry_run.let_through_recv(UnknownValue),
        ]
        return all(done)

    def follow(
        self,
        position: int,
        call: Call,
        work: object,
        outputs: Iterable[torch.Tensor],
        group_timeout: float,
    ) -> None:
        self._open[position] = min(call.timeout or group_timeout, group_timeout) < SHORT_TIMEOUT
        if call.blocking and not call.is_functional:
            self._wait_for([position])
        elif call.is_functional:
            for storage in (tensor.untyped_storage() for tensor in outputs):
                earlier = filter(self._open.__contains__, self._positions.get(storage, ()))
                self._positions[storage] = (*earlier, position)
        elif call.waited_unseen:
            self._leave_to_torch(position)
        elif work is not None:
            self._positions[work], self._calls[work] = (position,), call
            if call.point_to_point:
                weakref.finalize(work, self._drop, position).atexit = False

    def _leave_to_torch(self, position: int) -> None:
        """DDP waits for its buckets when the backward pass ends, and for all else at once."""
        wait = functools.partial(self._wait_for, [position])
        if not torch_dry_run.after_backward(wait):
            wait()

    def _wait_for(self, positions: Iterable[int], is_loose: bool = False) -> None:
        is_loose |= bool(self._thread.callbacks) or threading.get_ident() != self._main
        for position in positions:
            if (may_time_out := self._open.pop(position, None)) is not None:
                mark = Mark.LOOSE_WAIT if is_loose or may_time_out else Mark.WAIT
                self._journal.append(mark, position)

    def _wait_for_tensor(self, tensor: torch.Tensor) -> None:
        self._wait_for(self._positions.pop(tensor.untyped_storage(), ()))

    def _drop(self, position: int) -> None:
        if self._open.pop(position, None) is not None:
            self._journal.append(Mark.DROP, position)

    def _waiting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(handle: object, *args: Any, **kwargs: Any) -> Any:
            limit = next(iter((*args, *kwargs.values())), None)
            seconds = limit.total_seconds() if isinstance(limit, datetime.timedelta) else limit
            self._wait_for(self._positions.get(handle, ()), 0 < (seconds or 0) < SHORT_TIMEOUT)
            # The handle of a finished future takes no timeout.
            return original(handle) if handle in self._calls else original(handle, *args, **kwargs)

        return wait

    def _polling(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def poll(handle: object) -> Any:
            self._wait_for(self._positions.get(handle, ()), is_loose=True)
            return original(handle)

        return poll

    def _getting_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_future(work: object) -> Any:
            future = original(work)
            self._positions[future] = positions = self._positions.get(work, ())
            if _is_in_comm_hook():
                for position in positions:
                    self._leave_to_torch(position)
            return future

        return get_future

    def _calling_back(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def attach(future: object, callback: Callable[[Any], Any]) -> Any:
            positions = self._positions.get(future, ())

            def run(done: object) -> Any:
                self._thread.callbacks += 1
                try:
                    return callback(done)
                finally:
                    self._thread.callbacks -= 1

            if (following := original(future, run)) is not None:
                self._positions[following] = positions
            elif not _is_in_comm_hook():  # The rank may wait for what the callback does.
                self._wait_for(positions, is_loose=True)
            return following

        return attach

    def _collecting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def collect_all(futures: Any) -> Any:
            futures = list(futures)
            collected = original(futures)
            each = (self._positions.get(future, ()) for future in futures)
            self._positions[collected] = tuple(itertools.chain.from_iterable(each))
            return collected

        return collect_all

    def _telling_sender(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def source_rank(work: object) -> Any:
            call = self._calls.get(work)
            if call is None or sys._getframe(1).f_globals is vars(torch_private):
                return original(work)
            if call.peer is not None and call.group is not None:
                return call.group.members.index(call.peer)
            return UnknownValue(
                int, lambda: self._journal.give_up(Limitation.VALUE, "sender", call)
            )

        return source_rank


def _is_in_comm_hook() -> bool:
    """DDP waits for the future that such a hook returns."""
    callers = itertools.islice(frames.outward(sys._getframe(2)), _DEEPEST_HOOK)
    return any(type(each) is dist.GradBucket for at in callers for each in at.f_locals.values())
