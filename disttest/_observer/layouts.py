"""The order in which a backend puts a tensor's elements on the wire.

Most of gloo's operations copy element by element, and so are right for any layout. The others take
a tensor's memory as it lies, or that of a clone. Tests hold this against the real backend.

NCCL is given the address of each tensor, so nearly all of its operations take memory as it lies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from disttest._torch.dispatcher import flat_tensors
from disttest._trace.calls import Call, Layout

_IN_PLACE = ("allreduce_", "broadcast_", "reduce_", "send", "recv_")
_WITH_A_LIST = ("allgather_", "gather_", "scatter_", "reduce_scatter_")
_REDUCED_IN_A_CLONE = ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")


def describe(
    operator: str, call: Call, args: tuple[Any, ...], member: int, size: int
) -> tuple[Layout, ...]:
    """`member` is this rank's number in the group."""
    if not key(operator, args):
        return ()
    layouts: tuple[Layout, ...]
    if operator in _IN_PLACE:
        layouts = (_as_it_lies(0, "tensor", args[0][0]),) if size > 1 else ()
    elif call.rules.is_ordered:
        layouts = tuple(_on_nccl(operator, call, args, member, size))
    else:
        is_moved = size > 1 or operator in ("scatter_", "alltoall_base_")
        layouts = tuple(_on_gloo(operator, args, member)) if is_moved else ()
    return layouts if any(layout.order != () for layout in layouts) else ()


def key(operator: str, args: tuple[Any, ...]) -> tuple[object, ...]:
    """Empty if all the tensors are contiguous, or sparse."""
    tensors = args[0] if operator in _IN_PLACE else flat_tensors(args[:2])
    for tensor in tensors:
        if tensor.layout is torch.strided and not tensor.is_contiguous():
            return tuple((each.shape, each.stride()) for each in tensors)
    return ()


def is_staged_for_nccl(operator: str, call: Call, args: tuple[Any, ...]) -> bool:
    """Whether torch copies a list of tensors to or from a flat buffer of its own.

    Its old backend does, in allgather and reduce_scatter of ProcessGroupNCCL.cpp, for equal shapes.
    """
    if call.variant.is_nccl2 or operator not in ("allgather_", "reduce_scatter_"):
        return False
    return len({each.shape for each in flat_tensors(args[operator != "allgather_"])}) == 1


def _on_nccl(
    operator: str, call: Call, args: tuple[Any, ...], member: int, size: int
) -> Iterator[Layout]:
    outputs, inputs = flat_tensors(args[0]), flat_tensors(args[1])
    if operator == "allreduce_coalesced_":
        yield from (_as_it_lies(*each) for each in _numbered("tensor", outputs) if size > 1)
    elif operator == "alltoall_":  # One slot for each sender and receiver.
        for peer, (output, given) in enumerate(zip(outputs, inputs, strict=False)):
            yield _as_it_lies(peer * size + member, "output", output)
            yield _as_it_lies(member * size + peer, "input", given)
    elif operator == "alltoall_base_":
        yield from _rows(args)
    elif operator == "allgather_coalesced_":
        yield from (_as_it_lies(*each) for each in _numbered("output", outputs))
        for slot, given in enumerate(inputs, member * len(inputs)):
            yield _as_it_lies(slot, "input", given)
    elif operator in _WITH_A_LIST:
        gathers = operator in ("allgather_", "gather_")
        sides = [("output", outputs), ("input", inputs)]
        (role, listed), (own_role, (own,)) = sides if gathers else sides[::-1]
        # The root copies its own part, element by element.
        is_copied = call.root is not None and bool(listed)
        if not is_staged_for_nccl(operator, call, args):
            slots = [*_numbered(role, listed), (member, own_role, own)]
            yield from (_as_it_lies(*each) for each in slots if not is_copied or each[0] != member)
    else:
        for slot, (output, given) in enumerate(zip(outputs, inputs, strict=False)):
            if output.numel():  # Off its root, a gather has an empty one.
                yield _share(slot, "output", output, given)
            yield _share(slot, "input", given, output)


def _numbered(role: str, tensors: list[torch.Tensor]) -> list[tuple[int, str, torch.Tensor]]:
    return [(slot, role, each) for slot, each in enumerate(tensors)]


def _share(slot: int, role: str, tensor: torch.Tensor, other: torch.Tensor) -> Layout:
    """That of one rank's part of a tensor, if it is the one that holds the parts of all."""
    if not other.numel() or tensor.numel() <= other.numel() or tensor.is_contiguous():
        return _as_it_lies(slot, role, tensor)
    rows, rest = divmod(len(tensor), tensor.numel() // other.numel())
    is_whole = _order(tensor) is not None and not rest
    return Layout(slot, _order(tensor[:rows]) if is_whole else None, role, tensor.stride())


def _rows(args: tuple[Any, ...]) -> Iterator[Layout]:
    """The ranks' tensors in an all_to_all_single differ in length, not in their rows."""
    for role, tensor in (("output", args[0]), ("input", args[1])):
        if tensor.dim() and len(tensor):
            yield _as_it_lies(0, role, tensor[:1])._replace(strides=tensor.stride())


def _on_gloo(operator: str, args: tuple[Any, ...], member: int) -> Iterator[Layout]:
    if operator in _REDUCED_IN_A_CLONE:
        inputs = args[1] if isinstance(args[1], list) else [args[1]]
        yield from (_as_cloned(slot, "input", each) for slot, each in enumerate(inputs))
    elif operator == "alltoall_base_":
        yield from _rows(args)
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
