"""Pairs each rank's calls with those of its peers, as the backend does: by their order."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from disttest._trace.calls import Call, Family, Group, Layout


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


class LaidOut(NamedTuple):
    """One tensor of a call, and the rank's part that it belongs to."""

    part: IssuedCall
    layout: Layout | None
    """None for a contiguous one."""

    @property
    def order(self) -> tuple[tuple[int, int], ...] | None:
        return self.layout.order if self.layout else ()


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

    @property
    def call(self) -> Call:
        return self.parts[0].call

    @property
    def differs_in_shape(self) -> bool:
        calls = [part.call for part in self.parts]
        if self.guessed or _are_one(calls):
            return False
        even = all(call.counts is not None and len(call.counts) == 1 for call in calls)
        # Kindred operations, such as the two forms of all_gather, may well differ in shape.
        alike = len({call.operation for call in calls}) == 1 or calls[0].point_to_point
        return even and alike and len({call.shapes for call in calls}) > 1

    @property
    def differs_in_origin(self) -> bool:
        """Whether the ranks came to a collective by different lines, or for different modules."""
        first = self.call
        return not first.point_to_point and any(
            part.call is not first
            and (part.call.chain, part.call.subject) != (first.chain, first.subject)
            for part in self.parts
        )

    @property
    def differs_in_transport(self) -> bool:
        """Whether a send and its receive on NCCL differ in their tags, or in being batched."""
        send, receive = self.call, self.parts[-1].call
        differs = (send.tag, send.batched) != (receive.tag, receive.batched)
        return differs and send.point_to_point and send.has_nccl_rules

    @property
    def oddity(self) -> int:
        """A number for the kind of thing that a report might say of it, or else 0."""
        if self.disagreement or self.call.group_destroyed or self.wrong_lane():
            return 1
        if self.differs_in_transport:
            return 4
        return 2 if self.differs_in_shape else 3 if self.differs_in_origin else 0

    def wrong_lane(self) -> list[LaidOut]:
        """Tensors that meet each other, but whose elements do not travel in one order."""
        lanes = {layout.lane for part in self.parts for layout in part.call.layouts}
        for lane in sorted(lanes):
            tensors = [each for part in self.parts for each in _in_lane(part, lane)]
            orders = {each.order for each in tensors}
            if None in orders or len(orders) > 1:
                return tensors
        return []

    def wrong_splits(self) -> Iterator[tuple[IssuedCall, IssuedCall]]:
        """Each sender and receiver of an all_to_all that disagree on what passes between them."""
        return _wrong_splits(self.parts)


class Matching:
    """All the calls in a history, each with its partners."""

    def __init__(self, calls: Sequence[Sequence[IssuedCall]]) -> None:
        self.calls = calls
        """By rank."""
        self.matches: list[MatchedCalls] = []
        lanes: dict[Group, dict[int, list[IssuedCall]]] = collections.defaultdict(_lists)
        sends: dict[tuple[Group, int, int], list[IssuedCall]] = _lists()
        receives: dict[tuple[Group, int, int], list[IssuedCall]] = _lists()
        for issued in itertools.chain.from_iterable(calls):
            call = issued.call
            if call.group is None:
                self.matches.append(MatchedCalls([issued]))
            elif not call.point_to_point:
                lanes[call.group][issued.rank].append(issued)
            else:
                tag = 0 if call.has_nccl_rules else call.tag  # NCCL ignores tags.
                if call.family == Family.SEND:
                    sends[call.group, call.peer or 0, tag].append(issued)
                else:
                    receives[call.group, issued.rank, tag].append(issued)
        for group, lane in lanes.items():
            self.matches.extend(_collectives(group, lane))
        for mailbox in dict.fromkeys([*sends, *receives]):
            self.matches.extend(_transfers(mailbox[0], sends[mailbox], receives[mailbox]))
        groups = (*lanes, *(mailbox[0] for mailbox in (*sends, *receives)))
        self.backends = {group.backend for group in groups}
        if len(lanes) + len(sends) > 1:
            self.matches.sort(key=lambda matched: min(part.position for part in matched.parts))

    @classmethod
    def of_matches(cls, size: int, matches: Iterable[MatchedCalls]) -> Matching:
        """For calls that have been paired already."""
        calls: list[list[IssuedCall]] = [[] for _ in range(size)]
        matching = cls(calls)
        matching.matches = sorted(matches, key=lambda each: min(p.position for p in each.parts))
        for matched in matching.matches:
            for part in matched.parts:
                calls[part.rank].append(part)
        for own in calls:
            own.sort(key=lambda issued: issued.position)
        return matching

    @functools.cached_property
    def mismatch(self) -> MatchedCalls | None:
        """The first."""
        return next((matched for matched in self.matches if matched.disagreement), None)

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


def _lists() -> dict[Any, list[IssuedCall]]:
    return collections.defaultdict(list)


def _in_lane(part: IssuedCall, lane: int) -> list[LaidOut]:
    call = part.call
    if call.layouts:
        return [LaidOut(part, layout) for layout in call.layouts if layout.lane == lane]
    receiver = call.group.members[lane : lane + 1] if call.group else ()
    is_aside = call.family == Family.SCATTER and part.rank not in (call.root, *receiver)
    return [] if is_aside else [LaidOut(part, None)]


def _are_one(calls: Sequence[Call]) -> bool:
    return all(call is calls[0] for call in calls)


def _collectives(group: Group, lane: Mapping[int, list[IssuedCall]]) -> Iterator[MatchedCalls]:
    for row in itertools.zip_longest(*(lane[rank] for rank in group.members)):
        parts = [part for part in row if part is not None]
        absent: tuple[int, ...] = ()
        if len(parts) < len(row):
            absent = tuple(rank for rank, part in zip(group.members, row, strict=True) if not part)
        yield MatchedCalls(parts, absent, find_disagreement(parts))


def _transfers(
    group: Group, sends: list[IssuedCall], receives: list[IssuedCall]
) -> Iterator[MatchedCalls]:
    """For one receiving rank and tag."""
    waiting: dict[int, collections.deque[IssuedCall]] = collections.defaultdict(collections.deque)
    for send in sends:
        waiting[send.rank].append(send)
    sender = {each: each.source if each.call.peer is None else each.call.peer for each in receives}
    # A receive that does not know its sender may have taken what seems to be a later one's.
    unsure_from = next((each.position for each in receives if sender[each] is None), None)
    for receive in sorted(receives, key=lambda each: sender[each] is None):
        peer = sender[receive]
        sources = tuple(set(group.members) - {receive.rank}) if peer is None else (peer,)
        candidates = [rank for rank in sources if waiting[rank]]
        is_open = unsure_from is not None and receive.position >= unsure_from
        is_forced = receives[-1].position == unsure_from and len(candidates) == 1
        guessed = receive.order_unknown or (is_open and not is_forced)
        if candidates:
            parts = [waiting[candidates[0]].popleft(), receive]
            yield MatchedCalls(
                parts, (), None if guessed else find_disagreement(parts), guessed, is_open
            )
        else:
            yield MatchedCalls([receive], tuple(sorted(sources)), None, guessed, is_open)
    for send in itertools.chain.from_iterable(waiting.values()):
        yield MatchedCalls([send], (send.call.peer or 0,), None, unsure_from is not None)


def find_disagreement(parts: Sequence[IssuedCall]) -> Aspect | None:
    calls = [part.call for part in parts]
    if _are_one(calls) and calls[0].sends is None:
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
