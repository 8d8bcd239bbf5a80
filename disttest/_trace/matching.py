"""Calls with their partners, and the ways in which partners can disagree."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from disttest._trace.calls import Call, Family


class Aspect(enum.Enum):
    """A field of a Call on which ranks must agree, the most telling first."""

    FAMILY = "family"
    LISTED = "listed"
    COUNTS = "counts"
    DTYPE = "dtype"
    ROOT = "root"
    REDUCE_OP = "reduce_op"
    SPLITS = "sends"
    MODEL = "model_checksum"

    def of(self, call: Call) -> Any:
        return getattr(call, self.value)

    @property
    def kind(self) -> str:
        """The kind of finding that a disagreement on it is."""
        is_size = self in (Aspect.COUNTS, Aspect.SPLITS)
        return "TensorShapeMismatch" if is_size else "InvalidArgument"


@dataclasses.dataclass(slots=True, eq=False)
class IssuedCall:
    """One call of one rank, with what the journal later said of it."""

    rank: int
    position: int
    """In the rank's journal."""
    call: Call
    ordinal: int
    """It is that rank's Nth call in the test."""
    waited_at: int | None = None
    """The position from which the rank's CUDA stream waits for it."""
    source: int | None = None
    """The rank that a receive from any source has heard from."""
    order_unknown: bool = False
    dropped: bool = False
    batch: int | None = None
    """The same for all the calls of one batch."""
    connects: bool = False
    """NCCL would first have to connect the rank to its partners."""
    makes_communicator: bool = False
    failed_at: int | None = None
    """The position at which a wait for it raised."""


@dataclasses.dataclass(slots=True, eq=False)
class MatchedCalls:
    """The calls that make one collective, or one send with its receive."""

    parts: list[IssuedCall]
    absent: tuple[int, ...] = ()
    disagreement: Aspect | None = None
    """The first aspect in which the parts differ."""
    guessed: bool = False
    """Beside a receive from any source, it is not known that these are the ones that met."""
    awaits_source: bool = False
    """The pairing may change when such a receive learns its sender."""
    index: int = 0
    """The place of a collective in its group's order."""

    @property
    def call(self) -> Call:
        return self.parts[0].call

    @property
    def is_uniform(self) -> bool:
        """Whether all its ranks made the very same call, on the same line."""
        first = self.call
        return all(part.call is first for part in self.parts)

    @property
    def origins(self) -> Hashable:
        """A key that is equal for calls which each rank reaches in the same way."""
        return self.call.group, tuple((part.rank, part.call.chain) for part in self.parts)

    @property
    def has_failed(self) -> bool:
        return any(part.failed_at is not None for part in self.parts)

    @property
    def is_on_two_communicators(self) -> bool:
        """Whether a send and its receive cannot meet on NCCL, since only one is in a batch."""
        return len({part.call.communicator.peer is None for part in self.parts}) > 1

    def wrong_splits(self) -> Iterator[tuple[IssuedCall, IssuedCall]]:
        """Each sender and receiver of an all_to_all that disagree on what passes between them."""
        return _wrong_splits(self.parts)


class Matching:
    """The calls in a history at one moment, each with its partners."""

    def __init__(self, size: int, matches: Iterable[MatchedCalls] = ()) -> None:
        self.matches = sorted(matches, key=lambda each: min(part.position for part in each.parts))
        self.calls: list[list[IssuedCall]] = [[] for _ in range(size)]
        """By rank."""
        for matched in self.matches:
            for part in matched.parts:
                self.calls[part.rank].append(part)
        for own in self.calls:
            own.sort(key=operator.attrgetter("position"))

    @functools.cached_property
    def backends(self) -> set[str]:
        return {matched.call.rules.name for matched in self.matches}

    @functools.cached_property
    def mismatches(self) -> list[MatchedCalls]:
        return [matched for matched in self.matches if matched.disagreement]

    @functools.cached_property
    def incomplete(self) -> list[MatchedCalls]:
        """The transfers and collectives that lack a rank. A new_group moves no data."""
        lacking = (matched for matched in self.matches if matched.absent)
        return [matched for matched in lacking if matched.call.family != Family.NEW_GROUP]

    def find(self, rank: int, position: int | None) -> tuple[IssuedCall, MatchedCalls] | None:
        return self._by_position.get((rank, position))

    @functools.cached_property
    def _by_position(self) -> dict[tuple[int, int | None], tuple[IssuedCall, MatchedCalls]]:
        return {
            (part.rank, part.position): (part, matched)
            for matched in self.matches
            for part in matched.parts
        }


def find_disagreement(parts: Sequence[IssuedCall]) -> Aspect | None:
    calls = [part.call for part in parts]
    if calls[0].sends is None and all(call is calls[0] for call in calls):
        return None
    for aspect in Aspect:
        if aspect is Aspect.SPLITS:
            differs = any(_wrong_splits(parts))
        elif aspect is Aspect.FAMILY and calls[0].point_to_point:
            differs = False
        elif aspect is Aspect.LISTED and all(part.call.listed == (part.rank,) for part in parts):
            differs = False  # Groups of one connect to nobody, so their names cannot clash.
        else:
            differs = len({aspect.of(call) for call in calls} - {None}) > 1
        if differs:
            return aspect
    return None


def _wrong_splits(parts: Sequence[IssuedCall]) -> Iterator[tuple[IssuedCall, IssuedCall]]:
    if (group := parts[0].call.group) is None or parts[0].call.sends is None:
        return
    sides = [side for part in parts for side in (part.call.sends, part.call.receives)]
    distinct = {id(side): side for side in sides if side}.values()
    if len({count * side.row for side in distinct for count in set(side.sizes)}) == 1:
        return  # All are even, which spares a large group the look at each pair.
    index = {rank: at for at, rank in enumerate(group.members)}
    for sender, receiver in itertools.product(parts, repeat=2):
        sent, expected = sender.call.sends, receiver.call.receives
        if sent is None or expected is None:
            continue
        if sent.elements(index[receiver.rank]) != expected.elements(index[sender.rank]):
            yield sender, receiver
