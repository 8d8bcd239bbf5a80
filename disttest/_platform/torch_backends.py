"""The private torch APIs that a backend of disttest's own is built from."""

from __future__ import annotations

import datetime
import functools
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from disttest._platform import frames
from disttest._platform.torch_private import or_none

_C10D: Any = torch._C._distributed_c10d
_CPU = torch.device("cpu")


def serial_gloo(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """A gloo backend that runs its collectives one at a time, in the order of their calls."""
    gloo = _C10D.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options = gloo._Options()
    options._devices = [
        gloo.create_device(interface=interface) if interface else gloo.create_default_device()
    ]
    options._threads, options._timeout = 1, timeout
    return gloo(store, rank, size, options)


def cpu_backend(group: Any) -> Any:
    return group._get_backend(_CPU)


def finished_work(result: list[torch.Tensor]) -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return _C10D._create_work_from_future(future)


def claim_coalescing(is_ours: Callable[[object], bool]) -> None:
    """Makes those backend objects say that they coalesce calls."""
    original = _C10D.Backend.supports_coalescing
    _C10D.Backend.supports_coalescing = property(
        lambda backend: is_ours(backend) or original.fget(backend)
    )


@or_none
def allow_bfloat16_hooks(is_ours: Callable[[dist.ProcessGroup], bool]) -> None:
    """DDP refuses them by name in a build without NCCL, whatever the group can do."""
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    original = wrapper._check_comm_hook

    def check(ddp: Any, hook: Any) -> None:
        if getattr(hook, "__name__", "").startswith("bf16_") and is_ours(ddp.process_group):
            hook = functools.partial(hook)  # The same signature, which is still checked.
            hook.__name__ = "hook"
        original(ddp, hook)

    wrapper._check_comm_hook = check


def premul_factor(innermost: FrameType) -> float | torch.Tensor | None:
    """The dispatcher hides the factor of a PREMUL_SUM, but a caller still has the op in hand."""
    for frame in frames.outward(innermost):
        values = list(frame.f_locals.values())
        options = [each.reduceOp for each in values if type(each).__name__ in _REDUCE_OPTIONS]
        for op in (each for each in (*options, *values) if type(each) is dist.ReduceOp):
            state: Any = op.__getstate__()
            if int(state[0]) == int(_C10D.ReduceOp.PREMUL_SUM):
                return state[1]  # type: ignore[no-any-return]
    return None


_REDUCE_OPTIONS = (
    "AllreduceOptions",
    "AllreduceCoalescedOptions",
    "ReduceOptions",
    "ReduceScatterOptions",
)
