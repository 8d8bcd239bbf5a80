"""Handles for sends, receives and batches that behave as NCCL's do.

gloo's own cancel their message when they are dropped, hang if they are waited for twice, and never
say that they are complete before a wait.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from disttest._observer.handles import Handles

__tracebackhide__ = True


_FOREVER = datetime.timedelta(0)


class Handle(dist.Work):
    """The handle of some of gloo's works, which ends after the earlier ones in its queue."""

    def __init__(
        self,
        works: Sequence[Any],
        tensors: list[torch.Tensor],
        queue: collections.deque[Handle],
        handles: Handles,
    ) -> None:
        """`tensors` are the value of its future."""
        super().__init__()
        self._tensors = tensors
        self._handles = handles
        self._works = works
        self._queue = queue
        self._claims = itertools.count()
        self._is_over = threading.Event()
        self._is_polled = False
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        queue.append(self)

    def wait(self, timeout: datetime.timedelta = _FOREVER) -> bool:
        self._await(timeout)
        self._handles.note_end(self._works, has_waited=True)
        return True

    def is_completed(self) -> bool:
        self._start_waiting()
        if is_over := self._is_over.is_set():
            self._handles.note_end(self._works, has_waited=False)
        return is_over

    def get_future(self) -> torch.futures.Future[Any]:
        self._handles.follow_future(self._future, self._works)
        self._start_waiting()
        return self._future

    def _await(self, timeout: datetime.timedelta, is_aside: bool = False) -> None:
        while not self._is_over.is_set():
            try:
                first = self._queue[0]
            except IndexError:  # Another thread has just finished this one.
                break
            first._finish(timeout, is_aside)
            if first._error is not None:
                raise first._error
        if self._error is not None:
            raise self._error

    def _start_waiting(self) -> None:
        if not self._is_polled and not self._is_over.is_set():
            self._is_polled = True
            threading.Thread(target=self._wait_aside, name="nccl_sim", daemon=True).start()

    def _wait_aside(self) -> None:
        while not self._is_over.is_set():
            with contextlib.suppress(Exception):  # The future has it.
                self._await(_FOREVER, is_aside=True)

    def _finish(self, timeout: datetime.timedelta, is_aside: bool) -> None:
        if next(self._claims):  # Another thread is at it.
            self._is_over.wait()
            return
        self._handles.callbacks.is_backends = is_aside
        try:
            for work in self._works:
                work.wait(timeout)
        except Exception as error:
            self._error = error
        finally:
            self._handles.callbacks.is_backends = False
            if self._error is None:
                self._future.set_result(self._tensors)
            else:
                self._future.set_exception(self._error)
            self._is_over.set()
            self._queue.popleft()
