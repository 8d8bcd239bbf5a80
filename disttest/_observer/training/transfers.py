"""Tells whether some calls could have carried a model's weights from one rank to the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from disttest._observer.interceptors import Invocation
from disttest._observer.memory import tensors_in
from disttest._platform import tensors
from disttest._torch import training
from disttest._trace.calls import Family

_COPYING = (Family.BROADCAST, Family.SEND, Family.RECV)
_MOST_COMPARED = 16


class Transfers:
    """The calls since a model's last step.

    An evaluation gathers and reduces much. So such calls count only if they have the shapes of all
    the weights, or if one that is flat or pickled holds the first weights themselves.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.elements = sum(each.numel() for each in parameters)
        self._shapes = {tuple(each.shape) for each in parameters}
        self.clear()

    @property
    def may_carry_weights(self) -> bool:
        return self._copied >= self.elements or self._seen == self._shapes

    def clear(self) -> None:
        self._copied = 0
        self._seen: set[tuple[int, ...]] = set()

    def add(self, invocation: Invocation, parameters: Callable[[], list[torch.Tensor]]) -> None:
        call = invocation.known.call
        size = sum(map(math.prod, call.shapes))
        if call.family in _COPYING:
            self._copied += size
            return
        self._seen.update(self._shapes.intersection(call.shapes))
        is_pickle = call.dtype == "uint8" and size >= self.elements
        is_like_model = is_pickle or (self.elements,) in call.shapes
        if is_like_model and _holds_first(invocation.args, parameters(), is_pickle):
            self._copied += self.elements


@training.unobserved()
def _holds_first(args: object, parameters: list[torch.Tensor], is_anywhere: bool) -> bool:
    """Of a flat tensor it reads only the start, since it may be the gradients of every step."""
    if (first := next(tensors_in(parameters), None)) is None:
        return False
    start = tensors.raw_bytes(first.detach().reshape(-1)[:_MOST_COMPARED])
    end = None if is_anywhere else _MOST_COMPARED
    return any(start in tensors.raw_bytes(t.detach().reshape(-1)[:end]) for t in tensors_in(args))
