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
from disttest._torch import groups, hooks
from disttest._torch.hook import Hook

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


def add_features(is_ours: Callable[[object], bool]) -> None:
    """Makes those backend objects say that they coalesce calls, and lets them shrink."""

    def claim(row: Hook) -> None:
        original = row.value
        row.set(property(lambda backend: is_ours(backend) or original.fget(backend)))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def shrink(backend: Any, ranks_to_exclude: list[int], *args: Any, **kwargs: Any) -> Any:
            if not is_ours(backend) or (owner := groups.owner_of(backend)) is None:
                return original(backend, ranks_to_exclude, *args, **kwargs)
            left = [each for each in range(backend.size()) if each not in ranks_to_exclude]
            parent: Any = owner[0]
            store = dist.PrefixStore(f"shrunk to {left}", parent.get_group_store())
            timeout = hooks.GROUP_TIMEOUT.of(backend.options)
            return serial_backend(store, left.index(backend.rank()), len(left), timeout)

        return shrink

    claim(hooks.SUPPORTS_BATCHES)
    if hooks.SUPPORTS_SHRINKING.is_present():
        claim(hooks.SUPPORTS_SHRINKING)
        hooks.SHRINK.wrap(wrap)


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
