"""The order between the events of different ranks that their calls and signals prove."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
import operator
from collections.abc import Hashable, Iterable, Sequence

from disttest._trace.calls import Family
from disttest._trace.files import Action, FileOperation, Signal
from disttest._trace.matching import IssuedCall, MatchedCalls
from disttest._trace.replay import ranks_needed

Point = tuple[float, float]
"""A place in one rank's run: a position in its journal, and a time among the events there."""
_NEVER: Point = (math.inf, math.inf)
_Targets = list[tuple[int, Point]]
_FIRST = operator.itemgetter(0)


@dataclasses.dataclass(slots=True, eq=False)
class Event:
    """One rank's file operation or signal, with what is known to come after it."""

    rank: int
    what: FileOperation | Signal
    reach: tuple[Point, ...] = ()
    """For each rank, the first point that is after it. It outlasts the calls that proved it."""

    @property
    def point(self) -> Point:
        return self.what.when.position, self.what.when.ended

    @property
    def is_known_to_all(self) -> bool:
        return bool(self.reach) and _NEVER not in self.reach

    def precedes(self, other: Event) -> bool:
        return self.reach[other.rank] <= other.point


class Order:
    """A graph in which an edge leads from a point of one rank to points that had to wait for it.

    The threads of a rank count as one. That can prove too much, but never too little.
    """

    def __init__(
        self, size: int, events: Iterable[Event], matches: Iterable[MatchedCalls], is_over: bool
    ) -> None:
        """`is_over` says that the calls which are missing will never come."""
        self._events: list[list[Event]] = [[] for _ in range(size)]
        self._edges: list[list[tuple[Point, _Targets]]] = [[] for _ in range(size)]
        self._in_flight_until: dict[tuple[int, int], Point] = {}
        for event in sorted(events, key=lambda each: each.point):
            self._events[event.rank].append(event)
            when = event.what.when
            for position in when.in_flight:
                self._in_flight_until[event.rank, position] = when.position, when.ended + 1
        for matched in matches:
            if matched.call.family != Family.NEW_GROUP:  # Its rendezvous is a signal.
                self._add_call(matched, is_over)
        self._add_signals()
        self._add_locks()
        for edges in self._edges:
            edges.sort(key=_FIRST)

    def extend_reach(self, of_all: bool) -> None:
        """Updates each event's reach, or only that of those which some rank does not know of."""
        for rank, events in enumerate(self._events):
            # An event reaches all that a later one does, so no edge is followed twice.
            reach = [_NEVER] * len(self._events)
            followed: set[int] = set()
            for event in reversed(events):
                if of_all or not event.is_known_to_all:
                    self._spread(reach, [(rank, event.point), *enumerate(event.reach)], followed)
                    event.reach = tuple(reach)

    def _spread(self, reach: list[Point], pending: _Targets, followed: set[int]) -> None:
        while pending:
            rank, point = pending.pop()
            if point >= (before := reach[rank]):
                continue
            reach[rank], edges = point, self._edges[rank]
            end = len(edges) if before is _NEVER else bisect.bisect_left(edges, before, key=_FIRST)
            # The earliest edge goes on top, since it makes most of the others idle.
            for _, targets in reversed(edges[bisect.bisect_left(edges, point, key=_FIRST) : end]):
                if id(targets) not in followed:
                    followed.add(id(targets))
                    pending += targets

    def _end_of(self, part: IssuedCall) -> tuple[int, Point]:
        return part.rank, self._in_flight_until.get((part.rank, part.position), _start_of(part))

    def _add_call(self, matched: MatchedCalls, is_over: bool) -> None:
        after_all: _Targets = []
        starts = {part.rank: _start_of(part) for part in matched.parts}
        for part in matched.parts:
            if (needed := ranks_needed(part)) is None:
                after_all.append(self._end_of(part))
            for rank in starts.keys() & (needed or ()):
                self._edges[rank].append((starts[rank], [self._end_of(part)]))
        for rank, start in starts.items():
            self._edges[rank].append((start, after_all))
        # A rank that gets past a call without its peer has seen that peer end, or given it up.
        for rank in matched.absent if is_over or matched.has_failed else ():
            self._edges[rank].append((_NEVER, list(map(self._end_of, matched.parts))))

    def _add_signals(self) -> None:
        givers: dict[Hashable, dict[int, list[Event]]] = collections.defaultdict(dict)
        for rank, events in enumerate(self._events):
            for event in events:
                for key in event.what.gives():
                    givers[key].setdefault(rank, []).append(event)
        for events in self._events:
            polled_until = math.inf
            for taker in reversed(events):
                what = taker.what
                polled_until = polled_until if what.is_poll else what.when.ended
                for key in what.takes():
                    for own in givers[key].values():
                        self._link(own, taker, polled_until, "began")

    def _add_locks(self) -> None:
        """A release is not seen, so a lock follows all that its earlier holders have done."""
        holders: dict[str, set[int]] = collections.defaultdict(set)
        locks = [
            (each.what.when.ended, each.what.path, each)
            for events in self._events
            for each in events
            if isinstance(each.what, FileOperation) and each.what.action is Action.LOCK
        ]
        for time, path, lock in sorted(locks, key=_FIRST):
            for rank in holders[path]:
                self._link(self._events[rank], lock, time, "ended")
            holders[path].add(lock.rank)

    def _link(self, givers: Sequence[Event], taker: Event, time: float, field: str) -> None:
        """From the last of one rank's events by that time. Another host's clock tells nothing."""
        count = len(givers)
        if givers[0].what.when.host == taker.what.when.host:
            count = bisect.bisect(givers, time, key=operator.attrgetter(f"what.when.{field}"))
        if count and (giver := givers[count - 1]).rank != taker.rank:
            self._edges[giver.rank].append((giver.point, [(taker.rank, taker.point)]))


def _start_of(part: IssuedCall) -> Point:
    return part.position, math.inf
