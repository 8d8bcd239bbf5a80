"""What the controller and the processes of a dry run say to each other, beyond the usual."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from disttest._trace.calls import Call, Group, Site

UNKNOWN_VALUE = "UnknownValue"
"""The name of the class that stands for a received number, as errors about one show it."""


@dataclasses.dataclass(frozen=True)
class InferredShapes:
    """What DTensor has worked out on one rank, and need not on the others."""

    pickled: bytes


@dataclasses.dataclass(frozen=True)
class ForkServerSettings:
    """The settings of a process that forks the ranks of a dry run, one at a time."""

    shares_start_up: bool = False
    """Whether it starts pytest once, for all its ranks."""
    warms_up: bool = False
    shapes: InferredShapes | None = None


@dataclasses.dataclass(frozen=True)
class ForkServerReady:
    """A fork server's word that it can take an order. One that must not share exits instead."""


class Mark(enum.IntEnum):
    """The kind of an entry in a program. They follow those of the journal's `Entry`."""

    CALL = 8
    """The values are indices: of the template, the group and the peer."""
    WAIT = enum.auto()
    """The value is the position of a call."""
    LOOSE_WAIT = enum.auto()
    """The same, but the rank may be able to go on without the call."""
    DROP = enum.auto()
    """The value is the position of a send or receive whose handle went before any wait."""
    NEW_GROUPS = enum.auto()
    """Some calls of new_group in a row. The value is an index into `Trace.new_group_runs`."""
    NOTHING = enum.auto()


class Program(NamedTuple):
    """What a rank did, less its own groups and peers, so that many ranks have the same."""

    templates: tuple[Call, ...]
    """Without group and peer. A root is numbered within the group."""
    entries: tuple[tuple[int, ...], ...]
    """A Mark and its values, for each position in the rank's journal."""


class NewGroup(NamedTuple):
    """One call of new_group."""

    template: Call
    listed: tuple[int, ...]
    world: int
    """How many default groups there had been by then."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """All the calls of one rank. What is pickled need be read only if no other rank has sent it."""

    program: bytes
    groups: tuple[Group, ...]
    peers: tuple[int | None, ...]
    new_groups: bytes
    """A tuple of NewGroup."""
    new_group_runs: tuple[int, ...]


class Limitation(enum.Enum):
    """What a rank would need from its peers, and cannot have in a dry run."""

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
    HOOKS = enum.auto()
    """A part of torch that this version lacks."""


@dataclasses.dataclass(frozen=True)
class Undecided:
    """The point beyond which nothing can be told of a rank."""

    need: Limitation
    site: Site | None
    by: str = ""
    """The function or operator that has the need."""
    source: Call | None = None
    """The call that should have given the value."""
