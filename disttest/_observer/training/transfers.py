"""Tells whether some calls could have carried a model's weights from one rank to the others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from disttest._trace.calls import Call, Family

_COPYING = (Family.BROADCAST, Family.SEND, Family.RECV)


class Transfers:
    """The calls since a model's last step.

    An evaluation gathers and reduces much, so such calls count only in the weights' own shapes.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._elements = sum(each.numel() for each in parameters)
        self._bytes = sum(each.numel() * each.element_size() for each in parameters)
        self._shapes = {tuple(each.shape) for each in parameters}
        self.clear()

    @property
    def may_carry_weights(self) -> bool:
        return self._copied >= self._elements or self._seen == self._shapes

    def clear(self) -> None:
        self._copied = 0
        self._seen: set[tuple[int, ...]] = set()

    def add(self, call: Call) -> None:
        for shape in () if call.in_backward or call.module else call.shapes:
            size = math.prod(shape)
            is_pickle = call.dtype == "uint8" and size >= self._bytes
            if call.family in _COPYING or shape == (self._elements,) or is_pickle:
                self._copied += size
            elif shape in self._shapes:
                self._seen.add(shape)
