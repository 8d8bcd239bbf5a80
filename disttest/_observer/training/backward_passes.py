"""Tells where a rank leaves out a backward pass, ahead of the hang that this may end in."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch

from disttest._observer.interceptors import Invocation
from disttest._observer.training.listener import Forward, Listener
from disttest._protocol.training import NoBackward
from disttest._trace.calls import Site

MOST_TOLD = 256
_REMEMBERED = 8
_MOST_IN_A_ROW = 3


class _Count:
    """The forward passes, or the batches, since the last backward pass."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.total = self.pending = 0
        self.site: Site | None = None
        self.is_told = False
        self._usual = collections.deque([1, 1], maxlen=_REMEMBERED)

    @property
    def is_overdue(self) -> bool:
        """Whether a backward pass would usually have come. Of many in a row, only the first few."""
        excess = self.pending - sorted(self._usual)[len(self._usual) // 2]
        return not self.is_told and 0 <= excess < _MOST_IN_A_ROW

    def add(self, site: Site | None) -> None:
        self.total, self.pending = self.total + 1, self.pending + 1
        self.site, self.is_told = site, False

    def reset(self) -> None:
        if self.pending:
            self._usual.append(self.pending)
        self.pending = 0


class BackwardPasses(Listener):
    """Legal programs leave them out too, but on all ranks. So these are only clues to a failure."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._forwards, self._batches = _Count("forward pass"), _Count("batch")
        self._iterator: weakref.ref[Any] | None = None
        self._backward_passes = self._told = 0

    def drew(self, iterator: Any, batch: object, site: Site | None) -> None:
        if torch.is_grad_enabled():
            if self._iterator is None or self._iterator() is not iterator:
                self._iterator, self._batches.pending = weakref.ref(iterator), 0
            self._move_on(self._forwards, self._batches)
            self._batches.add(site)

    def exhausted(self, iterator: Any) -> None:
        if self._iterator is not None and self._iterator() is iterator:
            self._move_on(self._forwards, self._batches)

    def forward(self, forward: Forward) -> None:
        if forward.syncs:
            self._move_on(self._forwards)
            self._forwards.add(forward.site)
        elif not forward.has_grad:
            self._batches.pending = 0

    def called(self, invocation: Invocation) -> None:
        if self._forwards.pending and invocation.known.call.in_backward:
            self._backward_passes += 1
            self._forwards.reset()
            self._batches.reset()

    def stepped(self, optimizer: object, site: Site | None) -> None:
        self._move_on(self._forwards)

    def end(self) -> None:
        self._move_on(self._forwards)

    def _move_on(self, *counts: _Count) -> None:
        for count in counts:
            if count.is_overdue and self._forwards.total and self._told < MOST_TOLD:
                count.is_told, self._told = True, self._told + 1
                self._send(NoBackward(count.what, count.site, count.total, self._backward_passes))
