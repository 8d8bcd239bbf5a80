"""NCCL's collectives, each as one call of gloo's: an all_reduce, or an all_to_all of bytes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from disttest._frozen import frozen
from disttest._torch.gloo import premul_factor
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_Tensors = Sequence[torch.Tensor]
_PLAIN_OPS = ("SUM", "PRODUCT", "MIN", "MAX")
_PLAIN_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")


@frozen
class Staged:
    """A call that gloo runs on copies."""

    work: dist.Work
    copy_back: Callable[[], None]


def is_the_same_on_gloo(call: Call) -> bool:
    if call.family == Family.ALL_REDUCE:
        is_plain = call.reduce_op in _PLAIN_OPS and call.dtype in _PLAIN_DTYPES
        return is_plain and call.operation == "all_reduce"
    return call.family == Family.BARRIER or (
        call.family == Family.BROADCAST and call.dtype in _PLAIN_DTYPES
    )


def stage(gloo: Any, call: Call, args: tuple[Any, ...], given: dict[str, Any]) -> Staged:
    root, size = given.get("root_rank"), gloo.size()
    if root is not None and not 0 <= root < size:
        raise RuntimeError(f"invalid root rank: {root}")
    if call.family in (Family.ALL_REDUCE, Family.REDUCE):
        outputs = args[0] if root in (None, gloo.rank()) else []
        return _reduce(gloo, str(call.reduce_op), [args[0]], 0, outputs)
    if call.family == Family.REDUCE_SCATTER:
        outputs = _listed(args[0])
        shares = _shares(_listed(args[1]), outputs, size)
        return _reduce(gloo, str(call.reduce_op), shares, gloo.rank(), outputs)
    return _exchange(gloo, *_routes(call.family, args, given, gloo.rank(), size))


def _routes(
    family: Family, args: tuple[Any, ...], given: dict[str, Any], rank: int, size: int
) -> tuple[Sequence[_Tensors], Sequence[_Tensors]]:
    """What goes to each member, and what comes from each."""
    root = given.get("root_rank")
    nothing: list[_Tensors] = [[]] * size

    def at_root(tensors: _Tensors) -> list[_Tensors]:
        return [tensors if member == root else [] for member in range(size)]

    if family == Family.BROADCAST:
        return [args[0]] * size if rank == root else nothing, at_root(args[0])
    outputs, inputs = _listed(args[0]), _listed(args[1])
    if "output_lists" in given:  # all_gather_coalesced has one for each member.
        return [inputs] * size, outputs
    if family == Family.ALL_GATHER:
        return [inputs] * size, _shares(outputs, inputs, size)
    if family == Family.GATHER:
        return at_root(inputs), _shares(outputs, inputs, size) if rank == root else nothing
    if family == Family.SCATTER:
        return _shares(inputs, outputs, size) if rank == root else nothing, at_root(outputs)
    if "input_split_sizes" in given:
        inputs = _split(args[1], given["input_split_sizes"], size)
        outputs = _split(args[0], given["output_split_sizes"], size)
    return _one_each(inputs, size), _one_each(outputs, size)


def _listed(argument: Any) -> list[Any]:
    return argument if isinstance(argument, list) else [argument]


def _one_each(tensors: _Tensors, size: int) -> list[_Tensors]:
    if len(tensors) != size:
        raise ValueError(
            f"the list must have one tensor for each of {size} ranks, not {len(tensors)}"
        )
    return [[tensor] for tensor in tensors]


def _split(tensor: torch.Tensor, sizes: Sequence[int], size: int) -> list[torch.Tensor]:
    if not sizes and len(tensor) % size:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    return list(tensor.detach().split(list(sizes) or [len(tensor) // size] * size))


def _shares(wholes: list[Any], pieces: _Tensors, size: int) -> list[_Tensors]:
    """Each member's part of the larger side: of a list, or of tensors that NCCL takes as flat."""
    if wholes and isinstance(wholes[0], list):
        return _one_each(wholes[0], size)
    rows = []
    for whole, piece in zip(wholes, pieces, strict=True):
        if whole.dtype != piece.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if whole.numel() != size * piece.numel():
            raise ValueError(
                f"one tensor must have {size} times the {piece.numel()} elements of the other, "
                f"not {whole.numel()}"
            )
        whole = whole.detach()
        rows.append(whole.view(size, piece.numel()) if whole.is_contiguous() else whole.chunk(size))
    return [[row[member] for row in rows] for member in range(size)]


def _reduce(gloo: Any, op: str, shares: Sequence[_Tensors], own: int, outputs: _Tensors) -> Staged:
    flat = torch.cat([_real(tensor).reshape(-1) for share in shares for tensor in share])
    if flat.dtype is torch.bool:  # NCCL keeps it as a byte, which a sum could overflow.
        flat, op = flat.to(torch.uint8), "MAX" if op == "SUM" else op
    elif flat.is_floating_point() and flat.element_size() < 4:
        flat = flat.float()
    if op == "PREMUL_SUM":
        if (factor := premul_factor(sys._getframe())) is None:
            raise NotImplementedError("nccl_sim cannot read the factor of a PREMUL_SUM from C++")
        flat *= factor
    start = sum(_real(tensor).numel() for share in shares[:own] for tensor in share)
    counts = [_real(tensor).numel() for tensor in outputs]
    if outputs and counts != [_real(tensor).numel() for tensor in shares[own]]:
        raise ValueError("the output must have as many elements as this rank's input")

    def copy_back() -> None:
        result = flat[start : start + sum(counts)]
        if op == "AVG":
            rounding = None if result.is_floating_point() else "trunc"
            result = result.div(gloo.size(), rounding_mode=rounding)
        for output, values in zip(outputs, result.split(counts) if counts else (), strict=True):
            _real(output).copy_(values.view(_real(output).shape))

    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, op if op in _PLAIN_OPS else "SUM")
    return Staged(gloo.allreduce([flat], options), copy_back)


def _exchange(gloo: Any, sends: Sequence[_Tensors], receives: Sequence[_Tensors]) -> Staged:
    sent, expected = ([sum(t.nbytes for t in each) for each in side] for side in (sends, receives))
    if sent[gloo.rank()] != expected[gloo.rank()]:
        raise ValueError("this rank's input must have the size of its own place in the output")
    incoming = torch.empty(sum(expected), dtype=torch.uint8)
    outgoing = torch.cat([incoming[:0], *(_bytes(tensor) for each in sends for tensor in each)])
    outputs = [tensor for each in receives for tensor in each if tensor.numel()]

    def copy_back() -> None:
        pieces = incoming.split([tensor.nbytes for tensor in outputs]) if outputs else ()
        for output, piece in zip(outputs, pieces, strict=True):
            # A clone, since the piece may start at an address that does not suit the dtype.
            output.data.copy_(piece.clone().view(output.dtype).view(output.shape))

    work = gloo.alltoall_base(incoming, outgoing, expected, sent, dist.AllToAllOptions())
    return Staged(work, copy_back)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """By way of `data`, since a collective leaves a tensor's version as it is."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.data)
    return flat.view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)
