"""The description of a collective, a send or a receive, as one rank issued it."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from disttest import _backends
from disttest._frozen import frozen

# The calls of new_group must come in one order on all ranks, as if on a group of this name.
NEW_GROUP_QUEUE = "new_group"
# A report has the name that was called. Each of these is the same operation under its older one.
OLDER_NAMES = {
    "all_gather_single": "all_gather_into_tensor",
    "gather_single": "gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}
_LONGEST_PATH = 100


class Site(NamedTuple):
    """A line of the user's code."""

    path: str
    line: int
    via: str = ""
    """The library function that it called, if the rank was further in."""

    def __str__(self) -> str:
        # A very long path would crowd the cause out of a first line.
        path = self.path
        if len(path) > _LONGEST_PATH:
            path = "/".join(["...", *path.split("/")[-3:]])
        return f"{path}:{self.line}"


class Frame(NamedTuple):
    """One link of a call chain."""

    site: Site
    function: str
    is_users: bool


Chain = tuple[Frame, ...]
"""The few frames that tell how a rank got to a call, outermost first."""


class Group(NamedTuple):
    """One queue of operations: a process group has one for each of its backends."""

    name: str
    members: tuple[int, ...]
    backend: str
    """Each of torch's variants of NCCL is plain `nccl` here."""
    is_default: bool = False
    generation: int | None = None
    """The number with which it was last reconfigured."""


class Communicator(NamedTuple):
    """One of NCCL's queues: that of a group, or the one between this rank and a peer in it."""

    group: Group | None
    peer: int | None = None


class Family(enum.StrEnum):
    """A set of operations that can meet each other, as all_gather and all_gather_into_tensor do."""

    ALL_GATHER = enum.auto()
    ALL_REDUCE = enum.auto()
    ALL_TO_ALL = enum.auto()
    BARRIER = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    MONITORED_BARRIER = enum.auto()
    REDUCE = enum.auto()
    REDUCE_SCATTER = enum.auto()
    SCATTER = enum.auto()
    SEND = enum.auto()
    RECV = enum.auto()
    NEW_GROUP = enum.auto()
    STORE = enum.auto()


class Splits(NamedTuple):
    """How one side of an all_to_all is divided among the members."""

    sizes: tuple[int, ...]
    row: int = 1
    """The elements in one unit of `sizes`."""

    def elements(self, member: int) -> int:
        return self.sizes[member] * self.row


class Layout(NamedTuple):
    """The order in which the backend moves the elements of one tensor of a call."""

    slot: int
    """The tensors of one slot, on whatever ranks, meet each other."""
    order: tuple[tuple[int, int], ...] | None
    """Runs of (count, step), innermost first; empty if contiguous; None if no order is right."""
    role: str
    strides: tuple[int, ...]


class ShardedModule(NamedTuple):
    """The module for which FSDP2 makes a call."""

    name: str
    """Within its root; empty for a root."""
    kind: str
    site: Site | None
    """Where it was sharded."""
    nth_there: int
    in_test: tuple[int, int]
    """The test in which it was sharded, and how many modules had been by then."""

    def differs_from(self, other: ShardedModule) -> bool:
        if self.name and other.name:
            return self.name != other.name
        # Ranks may shard on lines of their own, or shard other modules too, but hardly both.
        is_elsewhere = (self.site, self.nth_there) != (other.site, other.nth_there)
        return is_elsewhere and self.in_test != other.in_test


@frozen
class Call:
    """One rank's part in an operation. Ranks are numbered as in the default group."""

    operation: str
    family: Family
    group: Group | None
    """None if the members cannot be told, and so nothing can be matched."""
    site: Site | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    counts: tuple[int, ...] | None = None
    """The element counts on which the ranks must agree; None if they may be uneven."""
    dtype: str | None = None
    root: int | None = None
    reduce_op: str | None = None
    peer: int | None = None
    """None in a receive from any source."""
    tag: int = 0
    sends: Splits | None = None
    receives: Splits | None = None
    listed: tuple[int, ...] | None = None
    """The ranks given to new_group."""
    keys: tuple[str, ...] = ()
    """Those awaited in a store."""
    timeout: float | None = None
    blocking: bool = True
    stream: int | None = None
    """The CUDA stream that was current."""
    waited_unseen: bool = False
    """torch's C++ issued it and waits for it, as in DDP, so an error of it passes unseen."""
    is_functional: bool = False
    """It is waited for when its result is first used, which is not seen either."""
    variant: _backends.NcclVariant = _backends.NcclVariant()
    """That of the group, if it is on NCCL."""
    is_split: bool = False
    """It makes a group by splitting another, which on NCCL needs every member of that."""
    batched: bool = False
    """It is part of a coalesced batch, as `batch_isend_irecv` makes on NCCL."""
    in_background: bool = False
    """A thread other than the main one issued it."""
    in_backward: bool = False
    group_destroyed: bool = False
    handling: str | None = None
    """The exception in flight, if the call is in an `except` or `finally` block."""
    chain: Chain = ()
    layouts: tuple[Layout, ...] = ()
    """Empty if all the tensors are moved in their plain order."""
    module: ShardedModule | None = None
    model_checksum: int | None = None
    """In a dry run, of the shapes of the parameters, which DDP is comparing by this call."""
    bucket_checksum: int | None = None
    """In a dry run, of this rank's order of DDP's buckets, which should become the root's."""

    @property
    def rules(self) -> _backends.Backend:
        return _backends.named(self.group.backend if self.group else "")

    @property
    def communicator(self) -> Communicator:
        is_alone = self.point_to_point and not self.batched
        is_of_pair = is_alone and self.variant.has_pair_communicators
        return Communicator(self.group, self.peer if is_of_pair else None)

    @property
    def point_to_point(self) -> bool:
        return self.family in _POINT_TO_POINT

    def on_any_group(self) -> Call:
        """The call with no group and no peer, and with its root numbered within the group."""
        members = self.group.members if self.group else ()
        root = members.index(self.root) if self.root in members else None
        return dataclasses.replace(self, group=None, peer=None, root=root)


_POINT_TO_POINT = (Family.SEND, Family.RECV)
