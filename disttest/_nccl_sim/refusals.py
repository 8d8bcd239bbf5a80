"""What torch's NCCL backend refuses, with the classes of error that it raises.

docs/nccl-sim.md gives the source of each rule.
"""

from __future__ import annotations

from typing import Any

import torch

from disttest._backends import NCCL_SIM
from disttest._torch.dispatcher import flat_tensors
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# torch copies the tensors of that argument to or from a flat buffer of its own.
_COPIED = {"allgather_": 0, "reduce_scatter_": 1}
_WITH_ONE_ARGUMENT = (Family.ALL_REDUCE, Family.BROADCAST, Family.REDUCE, Family.SEND, Family.RECV)


def check(operator: str, call: Call, args: tuple[Any, ...], rank: int) -> None:
    _check_operation(operator, call, rank)
    if call.family == Family.BARRIER:
        return
    takes_any_order = call.point_to_point or operator == "allreduce_coalesced_"
    for index in range(1 if call.family in _WITH_ONE_ARGUMENT else 2):
        tensors = flat_tensors(args[index])
        is_copied = _COPIED.get(operator) == index and len({each.shape for each in tensors}) == 1
        for tensor in tensors:
            _check_dtype(tensor.dtype.to_real(), call.reduce_op)
            if tensor.layout is not torch.strided:
                raise ValueError(
                    "Tensors must be dense: NCCL takes no sparse tensor. Use to_dense(), or a gloo "
                    "group"
                )
            if not is_copied:
                _check_layout(tensor, takes_any_order)


def _check_operation(operator: str, call: Call, rank: int) -> None:
    if operator == "recv_any_source_":
        raise NotImplementedError(
            "NCCL does not support recvAnysource, a receive from any source. Name the sender with "
            "`src`, or use a gloo group"
        )
    if call.family == Family.MONITORED_BARRIER:
        raise ValueError("monitored_barrier is only implemented for GLOO backend.")
    if operator == "allgather_coalesced_":
        raise NotImplementedError(
            "NCCL does not support allgather_coalesced. Call all_gather for each tensor"
        )
    if call.reduce_op in ("BAND", "BOR", "BXOR"):
        raise ValueError(
            f"Cannot use ReduceOp.{call.reduce_op} with NCCL, which has no bitwise reductions. For "
            "flags use MIN or MAX; otherwise all_gather and combine the values, or use a gloo group"
        )
    if call.point_to_point and call.peer == rank and not call.batched:
        raise RuntimeError(
            "NCCL lets a rank send to itself only within a batch. Put the send and the receive "
            "into one batch_isend_irecv, or copy the tensor"
        )


def _check_dtype(dtype: torch.dtype, reduce_op: str | None) -> None:
    name = str(dtype).removeprefix("torch.")
    if name not in NCCL_SIM.dtypes:
        raise TypeError(
            f"Input tensor data type is not supported for NCCL process group: {dtype}. Convert the "
            "tensor to int32, int64 or a float; or view it as uint8, if it is only to be moved"
        )
    if reduce_op is not None and name not in NCCL_SIM.reducible_dtypes:
        raise RuntimeError(
            f"Unsupported Float8 type for NCCL reduction: {dtype}. Reduce in a wider float"
        )
    if reduce_op == "AVG" and dtype is torch.bool:
        raise TypeError(
            "Cannot use ReduceOp.AVG with boolean inputs on NCCL. Convert the tensor to a float"
        )
    if reduce_op == "PREMUL_SUM" and dtype not in _FLOATS:
        raise TypeError(
            f"PreMulSum Data type must be half, float, bfloat16 or double on NCCL, not {dtype}. "
            "Convert the tensor"
        )


def _check_layout(tensor: torch.Tensor, takes_any_order: bool) -> None:
    order = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=order):
        return
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if not (takes_any_order and tensor.permute(by_stride).is_contiguous()):
        raise ValueError(
            f"Tensors must be {'non-overlapping and dense' if takes_any_order else 'contiguous'} "
            f"on NCCL, and this one has strides {list(tensor.stride())}. Give the call "
            "`.contiguous()` tensors, and copy the result back into the view"
        )
