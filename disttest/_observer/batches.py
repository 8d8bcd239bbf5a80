"""Watches coalesced batches, whose beginning and end pass by torch's dispatcher."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch.distributed as dist

from disttest._observer.call_table import CallTable
from disttest._observer.handles import Handles, Issued
from disttest._observer.interceptors import Invocation, Proceed
from disttest._torch import hooks
from disttest._trace.journal import Entry

__tracebackhide__ = True


class Batches:
    """The wrappers of a group's two methods for that, and the interceptor between them."""

    def __init__(self, call_table: CallTable, handles: Handles) -> None:
        self._open = call_table.open_batches
        self._handles = handles
        self._last: dict[int, Issued] = {}
        self._end_code: CodeType | None = None

    def install(self) -> None:
        hooks.START_BATCH.wrap(self._start)
        self._end_code = hooks.END_BATCH.wrap(self._end)

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        if invocation.position is not None and invocation.known.call.batched:
            self._last[threading.get_ident()] = Issued(invocation.position, invocation.known.call)
        return proceed(invocation)

    def ending_at(self, frame: FrameType) -> Issued | None:
        """The last call of the batch that a thread's innermost frame is launching."""
        return frame.f_locals.get("last") if frame.f_code is self._end_code else None

    def _start(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def start(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            result = original(group, *args, **kwargs)
            if self._handles.is_active:
                self._open[threading.get_ident()] = group
                self._handles.journal.append(Entry.BATCH, 0)
            return result

        return start

    def _end(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def end(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            self._open.pop(threading.get_ident(), None)
            last = self._last.pop(threading.get_ident(), None)
            work = original(group, *args, **kwargs)
            if work is not None and last is not None:
                self._handles.follow_batch(work, last)
            return work

        return end
