"""What torch's NCCL backend refuses, with the classes of error that it raises.

A comment gives the source of each rule. Unless it names a file, that is a function of
ProcessGroupNCCL.cpp, or of the folder nccl2, in torch's torch/csrc/distributed/c10d.
"""

from __future__ import annotations

from typing import Any

import torch

from disttest._backends import NCCL_SIM
from disttest._observer.layouts import is_staged_for_nccl
from disttest._torch import nccl
from disttest._torch.dispatcher import flat_tensors
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_WITH_ONE_ARGUMENT = (Family.ALL_REDUCE, Family.BROADCAST, Family.REDUCE, Family.SEND, Family.RECV)


def check(operator: str, call: Call, args: tuple[Any, ...], rank: int) -> None:
    _check_operation(operator, call, rank)
    if call.family == Family.BARRIER:
        return
    # check_gpu_single_tensor in ProcessGroupNCCL.cpp. nccl2's ensureTensorContiguous is stricter.
    # A few operations, such as _reduce_scatter_base, check no layout and so give wrong values.
    is_lenient = call.point_to_point or operator == "allreduce_coalesced_"
    takes_any_order = is_lenient and not call.variant.is_nccl2
    is_staged = is_staged_for_nccl(operator, call, args)
    for index in range(1 if call.family in _WITH_ONE_ARGUMENT else 2):
        is_copied = is_staged and index == (operator == "reduce_scatter_")
        for tensor in flat_tensors(args[index]):
            _check_dtype(tensor.dtype.to_real(), call.reduce_op)
            if tensor.layout is not torch.strided:
                raise ValueError(
                    "Tensors must be dense: NCCL takes no sparse tensor. Use to_dense(), or a gloo "
                    "group"
                )
            if not is_copied:
                _check_layout(tensor, takes_any_order)
    # reduce_scatter in ProcessGroupNCCL.cpp reduces into `.contiguous()` of the output.
    if is_staged and operator == "reduce_scatter_" and not args[0][0].is_contiguous():
        raise ValueError(
            "On NCCL, this torch would leave a channels_last output of reduce_scatter unwritten. "
            "Give the call a `.contiguous()` output"
        )


def _check_operation(operator: str, call: Call, rank: int) -> None:
    if operator == "recv_any_source_":  # recvAnysource.
        raise NotImplementedError(
            "NCCL does not support recvAnysource, a receive from any source. Name the sender with "
            "`src`, or use a gloo group"
        )
    if call.family == Family.MONITORED_BARRIER:  # Its docstring in distributed_c10d.py.
        raise ValueError("monitored_barrier is only implemented for GLOO backend.")
    if operator == "allgather_coalesced_" and not call.variant.is_nccl2:  # allgather_coalesced.
        raise NotImplementedError(
            "NCCL does not support allgather_coalesced. Call all_gather for each tensor"
        )
    if call.reduce_op in ("BAND", "BOR", "BXOR"):  # getNcclReduceOp.
        raise ValueError(
            f"Cannot use ReduceOp.{call.reduce_op} with NCCL, which has no bitwise reductions. For "
            "flags use MIN or MAX; otherwise all_gather and combine the values, or use a gloo group"
        )
    if call.point_to_point and call.peer == rank and not call.batched:  # NCCL's enqueue.cc.
        raise RuntimeError(
            "NCCL lets a rank send to itself only within a batch. Put the send and the receive "
            "into one batch_isend_irecv, or copy the tensor"
        )


def _check_dtype(dtype: torch.dtype, reduce_op: str | None) -> None:
    name = str(dtype).removeprefix("torch.")
    if name not in NCCL_SIM.dtypes:  # ncclDataType in NCCLUtils.hpp.
        raise TypeError(
            f"Input tensor data type is not supported for NCCL process group: {dtype}. Convert the "
            "tensor to int32, int64 or a float; or view it as uint8, if it is only to be moved"
        )
    if reduce_op is not None and name not in NCCL_SIM.reducible_dtypes:  # isUnsupportedFloat8.
        raise RuntimeError(
            f"Unsupported Float8 type for NCCL reduction: {dtype}. Reduce in a wider float"
        )
    if reduce_op == "AVG" and dtype is torch.bool:  # getNcclReduceOp.
        raise TypeError(
            "Cannot use ReduceOp.AVG with boolean inputs on NCCL. Convert the tensor to a float"
        )
    if reduce_op == "PREMUL_SUM" and dtype not in _FLOATS:  # getNcclReduceOp.
        raise TypeError(
            f"PreMulSum Data type must be half, float, bfloat16 or double on NCCL, not {dtype}. "
            "Convert the tensor"
        )
    # Until 2.14, getNcclReduceOp hands NCCL a float as the factor, of which it reads two bytes.
    if reduce_op == "PREMUL_SUM" and dtype is torch.bfloat16 and nccl.VERSION < (2, 14):
        raise TypeError(
            "Before torch 2.14, PREMUL_SUM of bfloat16 on NCCL multiplies by a wrong factor, often "
            "zero. Reduce in float32, as with FSDP2's reduce_dtype, or use a newer torch"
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
