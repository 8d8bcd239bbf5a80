"""The replay of a dry run's journals, until each rank has ended or waits for good."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from disttest import _checks
from disttest._dry_run.schedules import Schedules
from disttest._trace.calls import Family
from disttest._trace.history import RECENT_CALLS, CallHistory
from disttest._trace.journal import Entry
from disttest._trace.matching import IssuedCall, MatchedCalls, Matching
from disttest._trace.replay import Replay, Task

# A rank that never waits would otherwise get far ahead, and all its calls would stay open.
_ENTRIES_A_TURN = 64
# About so many calls that have met their partners are kept for the report, over all ranks.
_CALLS_KEPT = 16_384
_LEAST_KEPT = 3
_FOR_GOOD = object()


class Stop(NamedTuple):
    """A wait that does not end."""

    part: IssuedCall
    matched: MatchedCalls
    is_loose: bool
    """The rank may be able to go on without the call."""


class DryReplay(Replay):
    """One order in which the calls could come. Only receives from any source allow others."""

    def __init__(self, schedules: Schedules, ends: Sequence[int | None]) -> None:
        """`ends` has, for a rank whose later calls do not count, the position of the first."""
        super().__init__()
        self.positions = [0] * len(ends)
        """How far each rank has come."""
        self.stops: dict[int, Stop] = {}
        self.chosen: IssuedCall | None = None
        """The first receive from any source that could have been given another message."""
        recent = min(RECENT_CALLS, max(_LEAST_KEPT, _CALLS_KEPT // len(ends)))
        self._history = CallHistory(len(ends), _checks.notable, recent)
        self._schedules = schedules
        self._will_be_dropped: set[IssuedCall] = set()
        self._awaiting_drop: list[MatchedCalls] = []
        self._differ_in_buckets: dict[MatchedCalls, bool] = {}
        for rank, end in enumerate(ends):
            self.spawn(self._host(rank, end))

    def run_to_end(self, check: Callable[[], None]) -> None:
        """Calls `check` now and then, which may raise."""

        def between_rounds() -> None:
            check()
            self._history.forget_settled()

        self.run(between_rounds)
        while self._serve_any_source() or self._let_transfers_finish():
            self.run(between_rounds)

    def matching(self, more: Iterable[MatchedCalls]) -> Matching:
        """The history, with the call of each stop even if that is an old one."""
        stops = self.stops.values()
        forgotten = (each.matched for each in stops if not self._history.match_of(each.part))
        matches = [*self._history.matching().matches, *dict.fromkeys(forgotten), *more]
        return Matching(len(self.positions), matches)

    def awaited_by(self, stop: Stop) -> Sequence[int]:
        """The ranks whose calls could end the wait."""
        found = self._history.matching().find(stop.part.rank, stop.part.position)
        return self.needed_by(stop.part, stop.matched) or (found[1].absent if found else ())

    def differs_in_buckets(self, matched: MatchedCalls) -> bool:
        """Whether DDP would take the root's order of buckets from the call, in place of its own."""
        if matched not in self._differ_in_buckets:
            checksums = {part.call.bucket_checksum for part in matched.parts}
            self._differ_in_buckets[matched] = len(checksums) > 1
        return self._differ_in_buckets[matched]

    def needed_by(self, issued: IssuedCall, matched: MatchedCalls) -> list[int] | None:
        is_compared = issued.call.bucket_checksum is not None
        return None if is_compared else super().needed_by(issued, matched)

    def _parties(self, matched: MatchedCalls) -> Iterable[object]:
        if (group := matched.call.group) is None:
            return ()
        return (Family.SEND, Family.RECV) if matched.call.point_to_point else group.members

    def _host(self, rank: int, end: int | None) -> Task:
        schedule, history = self._schedules.by_rank[rank], self._history
        program, followed = schedule.program, {}
        for position, (kind, value) in enumerate(itertools.islice(program.entries, end)):
            if kind == Entry.ISSUED and position not in program.refused:
                issued = history.add(rank, position, self._schedules.call(schedule, value))
                matched = history.match_of(issued)
                assert matched is not None
                if position in program.followed:
                    followed[position] = issued, matched
                if position in program.dropped:
                    self._will_be_dropped.add(issued)
                self.start(issued, matched)
            elif kind == Entry.DROPPED and value in followed:
                issued, _ = followed.pop(value)
                issued.dropped = issued in self._will_be_dropped
            elif kind in (Entry.WAITED, Entry.MAY_WAIT) and value in followed:
                issued, matched = followed.pop(value)
                while key := self._held_by(issued, matched := history.match_of(issued) or matched):
                    self.stops[rank] = Stop(issued, matched, kind == Entry.MAY_WAIT)
                    yield key
                self.stops.pop(rank, None)
            self.positions[rank] = position + 1
            if not self.positions[rank] % _ENTRIES_A_TURN:
                yield None

    def _held_by(self, issued: IssuedCall, matched: MatchedCalls) -> Hashable:
        if key := self.blocker(issued, matched):
            return key
        is_compared = issued.call.bucket_checksum is not None
        if matched.disagreement or (is_compared and self.differs_in_buckets(matched)):
            return _FOR_GOOD
        if issued.call.point_to_point and not self._will_be_dropped.isdisjoint(matched.parts):
            self._awaiting_drop.append(matched)
            return matched
        return None

    def _serve_any_source(self) -> bool:
        """Only once nothing else moves, when all the messages that could come first have."""
        waiting = self._history.pairing.any_source_receives()
        offers = [(receive, list(itertools.islice(messages, 2))) for receive, messages in waiting]
        for receive, (message, *others) in (each for each in offers if each[1]):
            self.chosen = self.chosen or (receive if others else None)
            unpaired = self._history.match_of(receive)
            self._history.learn_source(receive, message.parts[0].rank)
            for matched in filter(None, (unpaired, message)):
                self.release(matched)
        return any(messages for _, messages in offers)

    def _let_transfers_finish(self) -> bool:
        """A handle that cannot go before its partner's wait has ended does not cancel anything."""
        finished = [each for each in self._awaiting_drop if not any(p.dropped for p in each.parts)]
        self._awaiting_drop.clear()
        for matched in finished:
            self._will_be_dropped.difference_update(matched.parts)
            self.wake(matched)
        return bool(finished)
