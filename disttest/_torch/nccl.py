"""Which of torch's backends for NCCL a group has, or under nccl_sim would have."""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from disttest import _backends
from disttest._torch import groups

_major, _minor, *_ = torch.__version__.split(".")
VERSION = (int(_major), int(_minor))

bound_in_simulation = weakref.WeakSet[Any]()
"""The groups on nccl_sim that were given a `device_id`. Bound for real, gloo could not split."""


def variant_of(group: Any, device_type: str) -> _backends.NcclVariant:
    name = groups.backend_name(group, device_type) or ""
    if not _backends.named(name).is_ordered:
        return _backends.NcclVariant()
    is_bound = group.bound_device_id is not None or group in bound_in_simulation
    setting = os.environ.get("TORCH_DIST_USE_NCCL2", "")
    return _backends.nccl_variant(name, VERSION, setting, is_bound)


def device_served(group: object) -> str | None:
    """The type of device for which the group has NCCL or nccl_sim."""
    names = {each: groups.backend_name(group, each) or "" for each in ("cuda", "cpu")}
    return next((each for each, name in names.items() if _backends.named(name).is_ordered), None)


def splits_default_group(given: dict[str, Any]) -> bool:
    """Whether a group with those arguments gets its communicator from ncclCommSplit.

    See `split_from` in _new_process_group_helper, and _get_split_source, in distributed_c10d.py.
    """
    world: Any = dist.group.WORLD
    if (device := device_served(world)) is None or not variant_of(world, device).is_eager:
        return False
    if getattr(given.get("backend_options"), "lazy_init", False):
        return False
    asked = str(given["backend"])
    is_alike = groups.backend_name(world, device) in _backends.parts(asked)
    can_split = dict(groups.backends_of(world))[device].supports_splitting
    return bool(can_split) and (is_alike or asked == dist.get_backend())
