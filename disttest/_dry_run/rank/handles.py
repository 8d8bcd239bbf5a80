"""Records where a rank would wait. Its calls are all over at once, so it never does."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from disttest._dry_run.messages import Limitation
from disttest._dry_run.rank.local_journal import LocalJournal
from disttest._dry_run.rank.unknown import UnknownValue
from disttest._observer.handles import Handles, Issued
from disttest._protocol.events import SHORT_TIMEOUT
from disttest._torch import fakes, hooks, training
from disttest._trace.calls import Call
from disttest._trace.journal import Entry

__tracebackhide__ = True


class DryHandles(Handles):
    """The handles of a rank that runs alone. Every wait goes into its journal."""

    journal: LocalJournal

    def __init__(self, journal: LocalJournal) -> None:
        super().__init__(journal)
        self._open: dict[int, bool] = {}
        """By position, whether a call that has not been waited for has a short timeout."""
        self._functional = weakref.WeakKeyDictionary[object, tuple[int, ...]]()
        """By storage, the functional collectives that write to it."""
        self._waits_beside_threads: list[int] = []
        self._main = threading.get_ident()

    def install(self) -> None:
        # The handle of a finished future takes no timeout.
        hooks.WORK_WAIT.wrap(lambda original: lambda work, *_, **__: original(work))
        super().install()
        hooks.SOURCE_RANK.wrap(self._telling_sender)
        fakes.on_functional_wait(self._wait_for_tensor)
        fakes.let_through_recv(UnknownValue)

    def note_call(
        self, position: int, call: Call, outputs: Iterable[torch.Tensor], group_timeout: float
    ) -> None:
        self._open[position] = min(call.timeout or group_timeout, group_timeout) < SHORT_TIMEOUT
        # On a real backend this call might have come while the main thread still waited.
        while call.in_background and self._waits_beside_threads:
            self.journal.loosen(self._waits_beside_threads.pop())
        if call.is_functional:
            for storage in (tensor.untyped_storage() for tensor in outputs):
                earlier = filter(self._open.__contains__, self._functional.get(storage, ()))
                self._functional[storage] = (*earlier, position)
        elif call.blocking:
            self._wait_for(position)
        elif call.waited_unseen:
            self._leave_to_torch(Issued(position, call), None)

    def _note_wait(self, issued: Issued, limit: float | None) -> None:
        self._wait_for(issued.position, is_loose=limit is not None and limit < SHORT_TIMEOUT)

    def _note_poll(self, issued: Issued) -> None:
        self._wait_for(issued.position, is_loose=True)

    def _note_callback(self, issued: Issued, following: object) -> None:
        # With no future to wait for, the rank may wait for what the callback does.
        if following is None and not training.is_in_comm_hook():
            self._wait_for(issued.position, is_loose=True)

    def _note_sender(self, work: object, issued: Issued) -> None:
        """The replay picks one."""

    def _leave_to_torch(self, issued: Issued, future: object) -> None:
        """DDP waits for its buckets when the backward pass ends, and for all else at once."""
        wait = functools.partial(self._wait_for, issued.position)
        if not training.after_backward(wait):
            wait()

    def _wait_for(self, position: int, is_loose: bool = False) -> None:
        if (may_time_out := self._open.pop(position, None)) is None:
            return
        # On a real backend a future's callback runs in another thread.
        is_aside = self.callbacks.running or threading.get_ident() != self._main
        kind = Entry.MAY_WAIT if is_loose or may_time_out or is_aside else Entry.WAITED
        entry = self.journal.append(kind, position)
        if threading.active_count() > 1:
            self._waits_beside_threads.append(entry)

    def _wait_for_tensor(self, tensor: torch.Tensor) -> None:
        for position in self._functional.pop(tensor.untyped_storage(), ()):
            self._wait_for(position)

    def _telling_sender(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def source_rank(work: object) -> Any:
            if not (calls := self._calls.get(work)):
                return original(work)
            call = calls[0].call
            if call.peer is not None and call.group is not None:
                return call.group.members.index(call.peer)
            return UnknownValue(int, lambda: self.journal.give_up(Limitation.VALUE, "sender", call))

        return source_rank
