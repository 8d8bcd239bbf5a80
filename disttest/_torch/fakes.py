"""The parts of torch from which a dry run is built."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from disttest._torch import dispatcher, hooks
from disttest._torch.groups import GroupArguments, around_making


@hooks.FAKE_GROUP.guard(False)
def register_fake(name: str) -> bool:
    """Registers torch's fake backend under another name."""
    create = hooks.FAKE_GROUP.value

    def creator(store: object, rank: int, size: int, timeout: object) -> Any:
        return create(rank, size)

    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend(name, creator, devices=["cpu"])
    dist.Backend.default_device_backend_map.update(defaults)
    return True


def replace_backends(name: str, tell: Callable[[dist.ProcessGroup, GroupArguments], None]) -> None:
    """Gives each new group that backend. `get_backend` still names the one that was asked for."""

    def make(original: Callable[..., Any], given: dict[str, Any]) -> Any:
        if (asked := given["backend"]) == "fake":
            return original(**given)
        given.update(backend=dist.Backend(name), backend_options=None, device_id=None)
        group, store = made = original(**given)
        if isinstance(group, dist.ProcessGroup):
            hooks.LIVE_GROUPS.get()[group] = (asked, store)
            tell(group, GroupArguments.of(given))
        return made

    def wrap_split(original: Callable[..., Any]) -> Callable[..., Any]:
        def split(parent: Any, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
            group = original(parent, ranks, *args, **kwargs)
            if group is not None and dist.get_backend(parent) != "fake":
                members = tuple(dist.get_global_rank(parent, each) for each in ranks)
                limit = kwargs["timeout"].total_seconds() if kwargs.get("timeout") else math.inf
                made = GroupArguments(group.group_name, members, len(ranks), limit, "split_group")
                tell(group, made)
            return group

        return split

    around_making(make)
    hooks.SPLIT_GROUP.wrap(wrap_split)
    # As on gloo, each send and receive of a batch then has a handle of its own.
    hooks.FAKE_BATCHES.set(property(lambda backend: False))


def sparse_values(tensor: Any) -> tuple[torch.Tensor, ...]:
    """Empty for a tensor that is not sparse."""
    if tensor.is_sparse:
        return (hooks.SPARSE_VALUES.of(tensor)(),)
    return (tensor.values(),) if tensor.layout in (torch.sparse_csr, torch.sparse_csc) else ()


def let_through_recv(kind: type) -> None:
    """Makes `recv` return a sender of that type as it is, with no check and no translation."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def unless_unknown(group: Any, group_rank: Any, *args: Any) -> Any:
            return group_rank if type(group_rank) is kind else original(group, group_rank, *args)

        return unless_unknown

    hooks.CHECK_NOT_SELF.wrap(wrap)
    hooks.GLOBAL_RANK.wrap(wrap)


def on_functional_wait(tell: Callable[[torch.Tensor], None]) -> None:
    """Tells of each tensor whose functional collective is waited for."""

    def make_kernel(operator: dispatcher.Operator) -> Callable[..., Any]:
        def kernel(keys: Any, awaited: torch.Tensor | list[torch.Tensor]) -> Any:
            for tensor in dispatcher.flat_tensors(awaited):
                tell(tensor)
            return operator.redispatch(keys & operator.keys_below, awaited)

        return kernel

    for row in hooks.FUNCTIONAL_WAITS:
        dispatcher.interpose(row, make_kernel)


@hooks.SHARDING_CACHE.guard(None)
def forget_sharding_decisions() -> None:
    """DTensor's caches hold meshes, and a mesh holds the coordinates of its rank."""
    hooks.SHARDING_CACHE.value()


def spare_work_in_dtensor() -> None:
    """Drops two costs that grow with the number of operators and of ranks."""
    # DTensor makes a FakeTensorMode for each new operator, and each keeps a stack to debug by.
    quick = {**vars(traceback), "extract_stack": traceback.StackSummary}
    hooks.FAKE_TENSOR_STACKS.set(SimpleNamespace(**quick))

    # FSDP2 makes an empty tensor for each parameter and each rank that gets no part of it.
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def chunk(tensor: torch.Tensor, num_chunks: int, dim: int) -> Any:
            # One chunk more than there are rows gives the same rows, and a single empty chunk.
            chunks = original(tensor, min(num_chunks, tensor.size(dim) + 1), dim)
            return chunks + chunks[-1:] * (num_chunks - len(chunks))

        return chunk

    hooks.FSDP_CHUNK.wrap(wrap)


def wrap_shape_inference(wrap: Callable[[Any], Any]) -> None:
    """Wraps the method by which DTensor finds an operator's output shapes, if it is imported."""
    if "torch.distributed.tensor" in sys.modules:
        hooks.INFER_SHAPES.wrap(wrap)


@hooks.INFER_SHAPES.guard(None)
def shape_question(schema: Any) -> tuple[object, ...] | None:
    """All that the answer of that method depends on. None for an operator that is not torch's."""
    if schema.op.namespace != "aten" or hooks.MODE_COUNT.value():
        return None

    def described(value: Any) -> object:
        if type(value).__name__ == "DTensorSpec":
            return "tensor", value.mesh.device_type, *value.tensor_meta
        return list(map(described, value)) if type(value) in (list, tuple) else value

    settings = (torch.get_default_dtype(), torch.is_autocast_enabled("cpu"))
    keywords = list(schema.kwargs_schema.items())
    return str(schema.op), settings, described(schema.args_schema), described(keywords)
