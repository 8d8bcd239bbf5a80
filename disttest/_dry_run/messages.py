"""What the controller and the processes of a dry run say to each other, beyond the usual."""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from disttest._frozen import frozen
from disttest._trace.calls import Call, Group, Site

UNKNOWN_VALUE = "UnknownValue"
"""The name of the class that stands for a received number, as errors about one show it."""
VARIABLES = {
    "TORCHDYNAMO_DISABLE": "1",  # Compiled code would hide what is computed from received values.
    "TORCH_DIST_INIT_BARRIER": "0",
}
_ON_GLOO = "Run this test on gloo"


@frozen
class InferredShapes:
    """What DTensor has worked out on one rank, and need not on the others."""

    pickled: bytes


@frozen
class ForkServerSettings:
    """The settings of a process that forks the ranks of a dry run, one at a time."""

    shares_start_up: bool = False
    """Whether it starts pytest once, for all its ranks."""
    warms_up: bool = False
    shapes: InferredShapes | None = None

    def __call__(self, startup: Any, config: Any) -> Callable[[int], NoReturn]:
        """Makes a newly forked process that server. The controller itself needs no torch."""
        server = importlib.import_module("disttest._dry_run.rank.fork_server").ForkServer
        return server(startup, self, config).leave  # type: ignore[no-any-return]


@frozen
class ForkServerReady:
    """A fork server's word that it can take an order. One that must not share exits instead."""


class Program(NamedTuple):
    """A rank's journal, less its own groups and peers, so that many ranks have the same."""

    entries: Sequence[int]
    calls: Mapping[int, tuple[Call, int, int]]
    """By number: the call on any group, and the indices of its group and its peer in the Trace."""


class NewGroup(NamedTuple):
    """One call of new_group."""

    template: Call
    listed: tuple[int, ...]
    world: int
    """How many default groups there had been by then."""


@frozen
class Trace:
    """All the calls of one rank. What is pickled need be read only if no other rank has sent it."""

    program: bytes
    groups: tuple[Group | None, ...]
    peers: tuple[int | None, ...]
    new_groups: bytes
    """A tuple of NewGroup."""
    new_group_runs: tuple[int, ...]


class Limitation(enum.Enum):
    """What a rank cannot have without peers. The value completes "it ...", and gives the remedy."""

    VALUE = (
        "needs a received value",
        f'{_ON_GLOO}, or put that line under `if world.backend != "dry_run"`',
    )
    OBJECT = "needs a received object", f"{_ON_GLOO}, or have each rank compute the object"
    STORE = "needs what another rank puts in a store, or serves on a port", _ON_GLOO
    FILE = (
        "needs a file that another rank may write",
        f"{_ON_GLOO}; for a rank's own files, use pytest's tmp_path",
    )
    FAULT = "injects a fault, which takes peers that are alive", _ON_GLOO
    ERROR = "expects an error that may be a real backend's to raise", _ON_GLOO
    PIPELINE_SHAPES = (
        "needs the shapes that its neighbours would send",
        "Give each PipelineStage its input_args and output_args",
    )
    TIMING = (
        "waits for a call that is never matched in time, but may go on without it: it polls, has "
        "a short timeout, or has another thread that makes calls",
        _ON_GLOO,
    )
    SAME_AS_ROOT = "needs the root's order of DDP's buckets, which is not its own", _ON_GLOO
    UNCHECKED_MISMATCH = (
        "needs the backend's answer to calls that disagree",
        f"{_ON_GLOO}, or leave out check_collectives=False",
    )
    SAME_RANKS = (
        "makes a default group with other ranks than the launcher's",
        "Take the rank and the size from RANK and WORLD_SIZE",
    )


@frozen
class Undecided:
    """The point beyond which nothing can be told of a rank."""

    limitation: Limitation
    site: Site | None
    by: str = ""
    """The function or operator that meets it."""
    source: Call | None = None
    """The call that should have given the value."""
