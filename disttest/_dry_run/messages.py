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
    """Something that a rank would need from its peers, and cannot have in a dry run."""

    VALUE = enum.auto()
    OBJECT = enum.auto()
    STORE = enum.auto()
    FILE = enum.auto()
    FAULT = enum.auto()
    ERROR = enum.auto()
    """One that the test expects, and that a real backend might raise."""
    PIPELINE_SHAPES = enum.auto()
    TIMING = enum.auto()
    """To know whether a call is over by some time."""
    SAME_AS_ROOT = enum.auto()
    """DDP's bookkeeping from the root, which is not the same as its own."""
    UNCHECKED_MISMATCH = enum.auto()
    """The backend's answer to calls that disagree."""
    SAME_RANKS = enum.auto()
    """A default group that numbers the ranks as the launcher does."""


@frozen
class Undecided:
    """The point beyond which nothing can be told of a rank."""

    limitation: Limitation
    site: Site | None
    by: str = ""
    """The function or operator that meets it."""
    source: Call | None = None
    """The call that should have given the value."""
