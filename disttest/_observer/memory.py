"""Tells whether two tensors have an element in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy
import torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# numpy may take exponential time over odd strides. Beyond this, the answer is no.
_MOST_WORK = 100_000


@dataclasses.dataclass(frozen=True, slots=True)
class Region:
    """The bytes of one tensor."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    item_size: int
    is_solid: bool
    """Every byte from start to end is its own."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        size, shape, start = tensor.element_size(), tuple(tensor.shape), tensor.data_ptr()
        strides = tuple(stride * size for stride in tensor.stride())
        span = size + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
        end = start + span if all(shape) else start
        return cls(start, end, shape, strides, size, tensor.is_contiguous())

    def overlaps(self, other: Region) -> bool:
        if self.start >= other.end or other.start >= self.end:
            return False
        if self.start == self.end or other.start == other.end:
            return False
        if self.is_solid and other.is_solid:
            return True
        try:
            return bool(numpy.shares_memory(self, other, max_work=_MOST_WORK))  # type: ignore[arg-type]
        except RuntimeError:
            return False

    def contains(self, other: Region) -> bool:
        return self.is_solid and self.start <= other.start < other.end <= self.end

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Lets numpy reason about the addresses. It never reads them."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.item_size}"}
        return {"version": 3, "data": (self.start, True), **layout}


def tensors_in(argument: object, with_meta: bool = False) -> Iterator[torch.Tensor]:
    """Those with memory of their own: in lists, and inside wrappers such as DTensor."""
    if type(argument) in PLAIN_TENSORS:
        tensor: Any = argument
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if is_dense and (with_meta or not tensor.is_meta):
            yield tensor
    elif isinstance(argument, list | tuple):
        for each in argument:
            yield from tensors_in(each, with_meta)
    elif isinstance(argument, torch.Tensor) and hasattr(argument, "__tensor_flatten__"):
        for name in argument.__tensor_flatten__()[0]:
            yield from tensors_in(getattr(argument, name), with_meta)
