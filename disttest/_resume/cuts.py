"""How far each rank can have got with its changes at one moment, given what orders the ranks."""

from __future__ import annotations

import bisect
import itertools
import random
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from disttest._resume.changes import OUTSIDE, Change, Kind
from disttest._trace.files import Mark, Moment
from disttest._trace.order import Event

Cut = tuple[int, ...]
"""For each rank, the number of its moves that are done."""
# The kernel looks for a fatal signal between the pages of a write, and not within one.
_PAGE = 4096
_MOST_LISTED = 4096
_AFTER_THE_TEST = sys.maxsize


class Move(NamedTuple):
    """One change, or several writes to one file, after which a kill is worth trying."""

    changes: tuple[Change, ...]
    is_partial: bool
    """The next move goes on writing the same file."""

    @property
    def last(self) -> Change:
        return self.changes[-1]


class Cuts:
    """The moves of all ranks, with the cuts through them that a real kill could make."""

    def __init__(self, marked: Sequence[Sequence[tuple[Change, Event]]]) -> None:
        """Takes each rank's changes, with the events that place them in the order of the ranks."""
        pieces = [
            [(piece, event) for change, event in own for piece in _split(change)] for own in marked
        ]
        needs = _needs(pieces)
        self.moves: list[list[Move]] = []
        stops: list[list[int]] = []
        for rank, own in enumerate(pieces):
            changes = [change for change, _ in own]
            awaited = {each[rank] for peer in needs if peer is not needs[rank] for each in peer}
            stops.append([0, *_stops(changes, awaited)])
            self.moves.append(
                [
                    Move(tuple(changes[start:end]), _goes_on(changes, end))
                    for start, end in itertools.pairwise(stops[-1])
                ]
            )
        self._least = [
            [tuple(map(bisect.bisect_left, stops, own[stop])) for stop in stops[rank]]
            for rank, own in enumerate(needs)
        ]
        self.end: Cut = tuple(map(len, self.moves))

    def least(self, rank: int, count: int) -> Cut:
        """The cut in which that rank has done so many moves, and the others as few as they can."""
        return self._least[rank][count]

    def most(self, rank: int, count: int) -> Cut:
        """The one in which the others have done as many as they can."""
        return tuple(
            bisect.bisect(own, count, key=lambda cut: cut[rank]) - 1 for own in self._least
        )

    def completed(self, counts: Sequence[int]) -> Cut:
        """The least cut that has at least those counts."""
        return tuple(map(max, counts, *itertools.starmap(self.least, enumerate(counts))))

    def changes(self, cut: Cut) -> Iterator[Change]:
        for moves, count in zip(self.moves, cut, strict=True):
            for move in moves[:count]:
                yield from move.changes

    def all(self) -> list[Cut] | None:
        """None if there are too many to list."""
        listed = [self.least(0, 0)]
        seen = set(listed)
        for cut in listed:
            for rank, count in enumerate(cut):
                if count < self.end[rank]:
                    later = tuple(map(max, cut, self.least(rank, count + 1)))
                    if later not in seen:
                        seen.add(later)
                        listed.append(later)
            if len(listed) > _MOST_LISTED:
                return None
        return listed

    def some(self, generator: random.Random) -> list[Cut]:
        """For each move, the cuts with its rank furthest ahead and behind, and one in between."""
        found: set[Cut] = set()
        for rank, end in enumerate(self.end):
            for count in range(end + 1):
                least, most = self.least(rank, count), self.most(rank, count)
                between = self.completed(list(map(generator.randint, least, most)))
                found |= {least, most, between}
        return sorted(found)


def with_events(
    changes: Sequence[Change], marks: Sequence[Event], size: int
) -> list[tuple[Change, Event]]:
    """Pairs one rank's. Those after the test, as in an exit handler, keep their observed order."""
    events = [
        Event(each.rank, each.what, tuple(min(at, (_AFTER_THE_TEST, 0)) for at in each.reach))
        for each in marks
    ]
    for late in changes[len(marks) :]:
        mark = Mark(Moment("", _AFTER_THE_TEST, late.time, late.time), (), False, False)
        events.append(Event(late.rank, mark, ((_AFTER_THE_TEST, late.time),) * size))
    return list(zip(changes, events, strict=True))


def _split(change: Change) -> list[Change]:
    """A write in two, at the edge of a page near its middle."""
    head = round((change.offset + change.size / 2) / _PAGE) * _PAGE - change.offset
    if not (change.has_bytes and 0 < head < change.size):
        return [change]
    rest = change._replace(
        offset=change.offset + head, size=change.size - head, kept_at=change.kept_at + head
    )
    return [change._replace(size=head), rest]


def _needs(pieces: Sequence[Sequence[tuple[Change, Event]]]) -> list[list[Cut]]:
    """For each rank and each count of its changes, how many of each rank's must be done."""
    size = len(pieces)
    needs = []
    for rank, own in enumerate(pieces):
        columns = []
        for peer in pieces:
            # An old event may have been judged before the call that orders it had come.
            backwards = (event.reach[rank] for _, event in reversed(peer))
            reaches = list(itertools.accumulate(backwards, min))[::-1]
            # A rank's threads count as one, which may even prove the reverse of what happened.
            times = [event.what.when.ended for _, event in peer]
            columns.append(
                [
                    min(
                        bisect.bisect(reaches, event.point),
                        bisect.bisect_left(times, event.what.when.ended),
                    )
                    for _, event in own
                ]
            )
        columns[rank] = list(range(1, len(own) + 1))
        needs.append([(0,) * size, *zip(*columns, strict=True)])
    return needs


def _stops(changes: Sequence[Change], awaited: set[int]) -> Iterator[int]:
    """The counts at which moves end. A series of writes is cut only once, near its middle."""
    start = 0
    for end in range(1, len(changes) + 1):
        if changes[end - 1].path.startswith(OUTSIDE):
            start = end
        elif end in awaited or not _goes_on(changes, end):
            sums = list(itertools.accumulate(each.size for each in changes[start:end]))
            if distances := [abs(2 * done - sums[-1]) for done in sums[:-1]]:
                yield start + 1 + distances.index(min(distances))
            yield (start := end)


def _goes_on(changes: Sequence[Change], count: int) -> bool:
    """Whether the next change is more of the same bytes, and not a later step's or a header."""
    if not 0 < count < len(changes):
        return False
    last, following = changes[count - 1 : count + 1]
    return (
        last.has_bytes
        and (last.kind, last.path) == (following.kind, following.path)
        and (last.steps == following.steps or last.is_in_background)
        and (last.kind is Kind.APPEND or last.offset + last.size == following.offset)
    )
