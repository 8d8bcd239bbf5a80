"""Tensors that are on the wrong device for NCCL."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from disttest._torch import groups, nccl
from disttest.errors import InvalidArgument

if TYPE_CHECKING:
    from disttest._observer.interceptors import Invocation, Proceed

__tracebackhide__ = True


class Misplacement(NamedTuple):
    """What is wrong with the device of a call's tensor, and the remedy."""

    reason: str
    expected: str
    is_hidden: bool = False
    """NCCL would not notice, since disttest has told it that each rank is on a host of its own."""


def misplacement(group: dist.ProcessGroup, device: torch.device) -> Misplacement | None:
    if nccl.device_served(group) != "cuda":
        return None
    # ProcessGroup::getBackend, in torch's ProcessGroup.cpp, raises for this.
    if device.type == "cpu" and groups.backend_name(group, "cpu") is None:
        return Misplacement(
            "it is on the CPU, and this group has only NCCL",
            "a tensor on the rank's GPU. Move it there, or use the backend cpu:gloo,cuda:nccl",
        )
    if device != torch.device("cuda", 0):
        return None
    # As _nccl2_device in distributed_c10d.py picks it. That backend refuses any other GPU in
    # checkTensorDevice, and NCCL two ranks on one in initTransportsRank, in its init.cc.
    own = int(os.environ.get("LOCAL_RANK") or dist.get_rank()) % torch.cuda.device_count()
    if own == 0:
        return None
    return Misplacement(
        f"it is on GPU 0, which is another rank's; this rank's is GPU {own}",
        "a GPU for each rank. Call torch.cuda.set_device(local_rank) before making any tensor",
        is_hidden=os.environ.get("NCCL_HOSTID", "").startswith("disttest-"),
    )


def intercept(proceed: Proceed, invocation: Invocation) -> Any:
    """Puts the cause before torch's error, which keeps its class."""
    if (wrong := invocation.known.misplacement) is None:
        return proceed(invocation)
    if wrong.is_hidden:
        raise InvalidArgument("tensor", wrong.reason, wrong.expected)
    try:
        return proceed(invocation)
    except RuntimeError as error:
        error.args = (f"wrong tensor: {wrong.reason}; expected {wrong.expected}.\n{error}",)
        raise
