"""Watches the calls made on a backend object, which pass by torch's dispatcher."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from disttest._observer import interceptors
from disttest._observer.call_table import CallTable
from disttest._platform import frames, torch_private
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_METHODS = {
    Family.ALL_GATHER: ("allgather", "_allgather_base", "allgather_coalesced"),
    Family.ALL_REDUCE: ("allreduce", "allreduce_coalesced"),
    Family.ALL_TO_ALL: ("alltoall", "alltoall_base"),
    Family.BARRIER: ("barrier",),
    Family.BROADCAST: ("broadcast",),
    Family.GATHER: ("gather",),
    Family.REDUCE: ("reduce",),
    Family.REDUCE_SCATTER: ("reduce_scatter", "_reduce_scatter_base"),
    Family.SCATTER: ("scatter",),
    Family.SEND: ("send",),
    Family.RECV: ("recv", "recv_anysource"),
}


def install(call_table: CallTable, issue: interceptors.Proceed) -> None:
    """Such a call keeps its place in the order. Only its kind is compared, not its tensors."""

    def watch(name: str, family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(backend: object, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            # A backend written in Python may pass a call that was seen already on to another.
            is_nested = any(map(interceptors.inside_backend, frames.outward(caller)))
            owner = None if is_nested else torch_private.group_of_backend(backend)
            group = owner and call_table.identify(*owner)
            if owner is None or not group:
                return original(backend, *args, **kwargs)
            peer, tag = _address(name, args, kwargs)
            peer = group.members[peer] if peer in range(len(group.members)) else peer
            call = Call(name, family, group, peer=peer, tag=tag, blocking=False)
            target = functools.partial(original, backend, **kwargs)
            known = call_table.enter(call, caller)
            return issue(interceptors.Invocation(known, owner[0], args, target, _as_work))

        return method

    for family, names in _METHODS.items():
        for name in names:
            torch_private.wrap_method("Backend", name, functools.partial(watch, name, family))


def _address(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, int]:
    """The peer within the group, and the tag."""
    order = {"send": ("dstRank", "tag"), "recv": ("srcRank", "tag"), "recv_anysource": ("tag",)}
    given = dict(zip(order.get(name, ()), args[1:], strict=False)) | kwargs
    return given.get("dstRank", given.get("srcRank")), given.get("tag", 0)


def _as_work(result: object) -> object:
    return result if isinstance(result, dist.Work) else None
