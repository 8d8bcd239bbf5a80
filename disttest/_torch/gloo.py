"""The parts of torch from which nccl_sim is built."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from disttest._platform import frames
from disttest._torch import hooks

_REDUCE_OPTIONS = (
    "AllreduceOptions",
    "AllreduceCoalescedOptions",
    "ReduceOptions",
    "ReduceScatterOptions",
)


def serial_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """A gloo backend that runs its collectives one at a time, in the order of their calls."""
    gloo: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    device = gloo.create_device(interface=interface) if interface else gloo.create_default_device()
    options = hooks.GLOO_OPTIONS.value()
    for setting, value in zip(hooks.GLOO_SETTINGS, ([device], 1, timeout), strict=True):
        setattr(options, setting.name, value)
    return gloo(store, rank, size, options)


def claim_coalescing(is_ours: Callable[[object], bool]) -> None:
    """Makes those backend objects say that they coalesce calls."""
    original = hooks.SUPPORTS_BATCHES.value
    hooks.SUPPORTS_BATCHES.set(property(lambda backend: is_ours(backend) or original.fget(backend)))


def premul_factor(innermost: FrameType) -> float | torch.Tensor | None:
    """The dispatcher hides the factor of a PREMUL_SUM, but a caller still has the op in hand."""
    for frame in frames.outward(innermost):
        values = list(frame.f_locals.values())
        options = [each.reduceOp for each in values if type(each).__name__ in _REDUCE_OPTIONS]
        for op in (each for each in (*options, *values) if type(each) is dist.ReduceOp):
            state: Any = op.__getstate__()
            if int(state[0]) == int(dist.ReduceOp.RedOpType.PREMUL_SUM):  # type: ignore[attr-defined]
                return state[1]  # type: ignore[no-any-return]
    return None
