"""Pairs each rank's operations with those of its peers, as the backend does: by their order."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from disttest._protocol.calls import SEND, Call, Group

# The parts of a Call on which ranks must agree, the most telling first.
ASPECTS = ("family", "counts", "dtype", "root", "reduce_op")


@dataclasses.dataclass(slots=True, eq=False)
class IssuedCall:
    rank: int
    position: int
    """In the rank's journal."""
    call: Call
    waited_at: int | None = None
    """The position from which the rank's CUDA stream waits for it."""


@dataclasses.dataclass(slots=True, eq=False)
class MatchedCalls:
    """One collective, or one send with its receive."""

    parts: list[IssuedCall]
    absent: tuple[int, ...]
    guessed: bool = False
    """Beside a receive from any source, which send met which receive is not known."""

    @property
    def disagreement(self) -> str | None:
        """The first aspect in which the parts differ."""
        calls = [part.call for part in self.parts]
        if self.guessed or len(calls) < 2:
            return None
        for aspect in ASPECTS[calls[0].point_to_point :]:
            if len({getattr(call, aspect) for call in calls} - {None}) > 1:
                return aspect
        return None

    @property
    def differs_in_shape(self) -> bool:
        calls = [part.call for part in self.parts]
        even = all(call.counts is not None and len(call.counts) == 1 for call in calls)
        # Kindred operations, such as the two forms of all_gather, may well differ in shape.
        alike = len({call.operation for call in calls}) == 1 or calls[0].point_to_point
        return even and alike and not self.guessed and len({call.shapes for call in calls}) > 1


class Matching:
    def __init__(self, issues: Sequence[Sequence[IssuedCall]], agreeing: bool = True) -> None:
        """With `agreeing` off, leaves out the collectives that are alike on all ranks."""
        self.issues = issues
        self.meetings: list[MatchedCalls] = []
        lanes: dict[Group, dict[int, list[IssuedCall]]] = collections.defaultdict(_lists)
        sends: dict[tuple[Group, int, int], list[IssuedCall]] = _lists()
        receives: dict[tuple[Group, int, int], list[IssuedCall]] = _lists()
        for issue in itertools.chain.from_iterable(issues):
            call = issue.call
            if call.group is None:
                continue
            if not call.point_to_point:
                lanes[call.group][issue.rank].append(issue)
                continue
            tag = 0 if call.on_stream else call.tag  # NCCL ignores tags.
            if call.family == SEND:
                sends[call.group, call.peer or 0, tag].append(issue)
            else:
                receives[call.group, issue.rank, tag].append(issue)
        for group, lane in lanes.items():
            self.meetings.extend(_collectives(group, lane, agreeing))
        for mailbox in dict.fromkeys([*sends, *receives]):
            self.meetings.extend(_transfers(sends[mailbox], receives[mailbox]))
        self.meetings.sort(key=lambda meeting: min(part.position for part in meeting.parts))
        self._by_issue = {
            (part.rank, part.position): (part, meeting)
            for meeting in self.meetings
            for part in meeting.parts
        }

    def find(self, rank: int, position: int) -> tuple[IssuedCall, MatchedCalls] | None:
        return self._by_issue.get((rank, position))

    def issue_at(self, rank: int, position: int) -> IssuedCall | None:
        return next((one for one in reversed(self.issues[rank]) if one.position == position), None)


def _lists() -> dict[Any, list[IssuedCall]]:
    return collections.defaultdict(list)


def _collectives(
    group: Group, lane: Mapping[int, list[IssuedCall]], agreeing: bool
) -> Iterator[MatchedCalls]:
    for row in itertools.zip_longest(*(lane[rank] for rank in group.members)):
        parts = [part for part in row if part is not None]
        if len(parts) < len(row):
            pairs = zip(group.members, row, strict=True)
            yield MatchedCalls(parts, tuple(rank for rank, part in pairs if part is None))
        elif agreeing or any(part.call is not parts[0].call for part in parts):
            yield MatchedCalls(parts, ())


def _transfers(sends: list[IssuedCall], receives: list[IssuedCall]) -> Iterator[MatchedCalls]:
    """For one receiving rank and tag."""
    guessed = any(receive.call.peer is None for receive in receives)
    waiting: dict[int, collections.deque[IssuedCall]] = collections.defaultdict(collections.deque)
    for send in sends:
        waiting[send.rank].append(send)
    for receive in sorted(receives, key=lambda receive: receive.call.peer is None):
        group, peer = receive.call.group, receive.call.peer
        assert group is not None
        others = tuple(rank for rank in group.members if rank != receive.rank)
        sources = others if peer is None else (peer,)
        source = next((rank for rank in sources if waiting[rank]), None)
        if source is None:
            yield MatchedCalls([receive], sources, guessed)
        else:
            yield MatchedCalls([waiting[source].popleft(), receive], (), guessed)
    for send in itertools.chain.from_iterable(waiting.values()):
        yield MatchedCalls([send], (send.call.peer or 0,), guessed)
