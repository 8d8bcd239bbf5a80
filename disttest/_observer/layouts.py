"""The order in which a backend puts a tensor's elements on the wire.

Most of gloo's operations copy element by element, and so are right for any layout. The others take
a tensor's memory as it lies, or that of a clone. Tests hold this against the real backend.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from disttest._torch.dispatcher import flat_tensors
from disttest._trace.calls import Layout

_IN_PLACE = ("allreduce_", "broadcast_", "reduce_", "send", "recv_")
_REDUCED_IN_A_CLONE = ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")


def describe(operator: str, args: tuple[Any, ...], member: int, size: int) -> tuple[Layout, ...]:
    """`member` is this rank's number in the group."""
    is_moved = size > 1 or operator in ("scatter_", "alltoall_base_")
    layouts = tuple(_layouts(operator, args, member)) if is_moved and key(operator, args) else ()
    return layouts if any(layout.order != () for layout in layouts) else ()


def key(operator: str, args: tuple[Any, ...]) -> tuple[object, ...]:
    """Empty if all the tensors are contiguous, or sparse."""
    tensors = args[0] if operator in _IN_PLACE else flat_tensors(args[:2])
    for tensor in tensors:
        if tensor.layout is torch.strided and not tensor.is_contiguous():
            return tuple((each.shape, each.stride()) for each in tensors)
    return ()


def _layouts(operator: str, args: tuple[Any, ...], member: int) -> Iterator[Layout]:
    if operator in _IN_PLACE:
        yield _as_it_lies(0, "tensor", args[0][0])
    elif operator in _REDUCED_IN_A_CLONE:
        inputs = args[1] if isinstance(args[1], list) else [args[1]]
        yield from (_as_cloned(slot, "input", each) for slot, each in enumerate(inputs))
    elif operator == "alltoall_base_":
        for role, tensor in (("output", args[0]), ("input", args[1])):
            if tensor.dim() and len(tensor):  # The ranks' tensors differ in length, not in rows.
                yield _as_it_lies(0, role, tensor[:1])._replace(strides=tensor.stride())
    elif operator == "scatter_":
        yield _as_it_lies(member, "output", args[0][0])
        for slot, each in enumerate(args[1][0] if args[1] else ()):
            yield _as_it_lies(slot, "input", each)
    elif operator == "reduce_scatter_":
        yield _as_it_lies(member, "output", args[0][0])
        slots = enumerate(args[1][0])
        yield from (_as_cloned(slot, "input", each) for slot, each in slots if slot != member)


def _as_it_lies(slot: int, role: str, tensor: torch.Tensor) -> Layout:
    return Layout(slot, _order(tensor), role, tensor.stride())


def _as_cloned(slot: int, role: str, tensor: torch.Tensor) -> Layout:
    clone = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    return Layout(slot, _order(clone), role, tensor.stride())


def _order(tensor: torch.Tensor) -> tuple[tuple[int, int], ...] | None:
    if tensor.is_contiguous():
        return ()
    shape, strides = tensor.shape, tensor.stride()
    runs: list[tuple[int, int]] = []
    expected = 1
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__):
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
        step = math.prod(shape[dim + 1 :])
        if runs and runs[-1][0] * runs[-1][1] == step:
            runs[-1] = (runs[-1][0] * shape[dim], runs[-1][1])
        else:
            runs.append((shape[dim], step))
    return tuple(runs)
