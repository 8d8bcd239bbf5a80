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

__tracebackhide__ = True


_FOREVER = datetime.timedelta(0)


class Handle(dist.Work):
    """The handle of some of gloo's works, which ends after the earlier ones in its queue."""

    def __init__(self, works: Sequence[Any], queue: collections.deque[Handle]) -> None:
        super().__init__()
        self._works = works
        self._queue = queue
        self._claims = itertools.count()
        self._is_over = threading.Event()
        self._is_polled = False
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        queue.append(self)

    def wait(self, timeout: datetime.timedelta = _FOREVER) -> bool:
        while not self._is_over.is_set():
            try:
                first = self._queue[0]
            except IndexError:  # Another thread has just finished this one.
                break
            first._finish(timeout)
            if first._error is not None:
                raise first._error
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self.get_future().done()

    def get_future(self) -> torch.futures.Future[Any]:
        if not self._is_polled and not self._future.done():
            self._is_polled = True
            threading.Thread(target=self._wait_aside, name="nccl_sim", daemon=True).start()
        return self._future

    def _wait_aside(self) -> None:
        while not self._is_over.is_set():
            with contextlib.suppress(Exception):  # The future has it.
                self.wait()

    def _finish(self, timeout: datetime.timedelta) -> None:
        if next(self._claims):  # Another thread is at it.
            self._is_over.wait()
            return
        try:
            for work in self._works:
                work.wait(timeout)
        except Exception as error:
            self._error = error
        finally:
            self._works = ()
            if self._error is None:
                self._future.set_result([])
            else:
                self._future.set_exception(self._error)
            self._is_over.set()
            self._queue.popleft()
