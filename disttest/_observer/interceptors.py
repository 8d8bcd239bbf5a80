"""The chain that each collective, send and receive passes through on its way to the backend."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch.distributed as dist

from disttest._observer.call_table import KnownCall
from disttest._torch.dispatcher import Operator
from disttest.errors import RankOutOfBounds

__tracebackhide__ = True


@dataclasses.dataclass(slots=True)
class Invocation:
    """One call, as it passes down the chain."""

    known: KnownCall
    group: dist.ProcessGroup
    args: tuple[Any, ...]
    backend: Callable[..., Any]
    """Takes `args`, and makes the real call."""
    work_of: Callable[[Any], object]
    """Gives the handle in what `backend` returned."""
    operator: Operator
    is_direct: bool = False
    """It is made on a backend object, and `args` are only what the operator's would be."""
    position: int | None = None
    """In the journal, once it is there."""


Proceed = Callable[[Invocation], Any]
Interceptor = Callable[[Proceed, Invocation], Any]
"""A link of the chain. It may act before and after it calls `proceed`, or raise instead."""


@dataclasses.dataclass
class Listeners:
    """What `disttest.measure` is told, in a process whose calls are recorded."""

    are_told: bool = False
    on_call: list[Callable[[Invocation], None]] = dataclasses.field(default_factory=list)


listeners = Listeners()


def chain(interceptors: Sequence[Interceptor]) -> Proceed:
    """The first one sees each call first."""
    proceed: Proceed = _to_backend
    for interceptor in reversed(interceptors):
        proceed = functools.partial(interceptor, proceed)
    return proceed


def inside_backend(frame: FrameType) -> Invocation | None:
    """The call that the backend is busy with, if that is where the frame has got to."""
    is_there = frame.f_code is _to_backend.__code__
    return frame.f_locals.get("invocation") if is_there else None


def check_peer(proceed: Proceed, invocation: Invocation) -> Any:
    """Refuses a peer outside the group. torch does not, and waits for a rank that never comes."""
    if (peer := invocation.known.stray_peer) is not None:
        raise RankOutOfBounds(peer, invocation.group.size())
    return proceed(invocation)


def _to_backend(invocation: Invocation) -> Any:
    return invocation.backend(*invocation.args)
