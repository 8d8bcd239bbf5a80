"""The calls that a gang has issued, read from the ranks' journals."""

from __future__ import annotations

import collections
import itertools
from typing import Protocol

from disttest._trace import streams
from disttest._trace.calls import Call, Family
from disttest._trace.journal import DESCRIPTIONS_KEPT, SOURCE_BITS, Entry, JournalOverflow
from disttest._trace.matching import IssuedCall, MatchedCalls, Matching

# So many of a rank's last calls stay although they have met their partners: for reports, and
# because a later entry may yet refer to them.
RECENT_CALLS = 1024

# By kind, so that many harmless ones cannot crowd out a mismatch.
_Oddities = dict[int, set[tuple[int, ...]]]


class JournalReader(Protocol):
    """The reading end of a rank's journal."""

    @property
    def length(self) -> int: ...

    def read(self, start: int, end: int) -> list[tuple[int, int]]: ...


class CallHistory:
    """The calls of the running test that still matter: the unmatched, the odd and the recent."""

    def __init__(self, size: int) -> None:
        self.lengths = [0] * size
        """How far each journal has been read."""
        self._described: list[dict[int, Call]] = [{} for _ in range(size)]
        self._oldest_described = [0] * size
        self._interned: dict[Call, Call] = {}
        self.start_over()

    def start_over(self) -> None:
        """A gang goes on to its next test only if everything was matched."""
        self._calls: list[dict[int, IssuedCall]] = [{} for _ in self.lengths]
        self._counts = [0] * len(self.lengths)
        self._batches = [0] * len(self.lengths)
        self._kept = 0
        self._matching: Matching | None = None
        self.has_gaps = False

    def __len__(self) -> int:
        return sum(map(len, self._calls))

    def describe(self, rank: int, number: int, call: Call) -> None:
        if len(self._interned) > DESCRIPTIONS_KEPT:
            self._interned.clear()
        # Ranks that run the same line then share one object, which is quick to compare.
        self._described[rank][number] = self._interned.setdefault(call, call)

    def read(self, rank: int, journal: JournalReader) -> bool:
        """Returns whether there was anything new."""
        start, end = self.lengths[rank], journal.length
        if start == end:
            return False
        self._matching = None
        try:
            entries = journal.read(start, end)
        except JournalOverflow:
            self.has_gaps, self.lengths[rank] = True, end
            return True
        for position, (kind, value) in enumerate(entries, start):
            if kind == Entry.BATCH:
                self._batches[rank] = position
            elif kind != Entry.ISSUED:
                self._amend(rank, position, kind, value)
            elif not self._issue(rank, position, value):
                end = position  # Its description is still on the way.
                break
        self.lengths[rank] = end
        return True

    def matching(self) -> Matching:
        self._matching = self._matching or Matching([list(own.values()) for own in self._calls])
        return self._matching

    def forget_settled(self) -> None:
        """Does its work only once the history has doubled, so the cost of a call is constant."""
        if len(self) <= 2 * max(self._kept, 2 * RECENT_CALLS * len(self._calls)):
            return
        oddities: _Oddities = collections.defaultdict(set)
        knot = streams.find_knot(self.matching())
        knotted = knot.matches if knot else set()
        for matched in self.matching().matches:
            if matched not in knotted and self._is_settled(matched, oddities):
                for part in matched.parts:
                    del self._calls[part.rank][part.position]
        self._kept, self._matching = len(self), None

    def _is_settled(self, matched: MatchedCalls, oddities: _Oddities) -> bool:
        if matched.absent or matched.awaits_source or any(part.connects for part in matched.parts):
            return False
        if any(part.ordinal > self._counts[part.rank] - RECENT_CALLS for part in matched.parts):
            return False
        if (kind := matched.oddity) and len(oddities[kind]) < RECENT_CALLS:
            calls = tuple(id(part.call) for part in matched.parts)
            if calls not in oddities[kind]:  # A report needs only the first of those alike.
                oddities[kind].add(calls)
                return False
        return True

    def _issue(self, rank: int, position: int, number: int) -> bool:
        described = self._described[rank]
        if (call := described.get(number)) is None:
            return False
        while self._oldest_described[rank] < number - DESCRIPTIONS_KEPT:
            described.pop(self._oldest_described[rank], None)
            self._oldest_described[rank] += 1
        self._counts[rank] = ordinal = self._counts[rank] + 1
        waited_at = position if call.blocking else None
        self._calls[rank][position] = issued = IssuedCall(rank, position, call, ordinal, waited_at)
        if call.batched:
            issued.batch = self._batches[rank]
        return True

    def _amend(self, rank: int, position: int, kind: int, value: int) -> None:
        calls = self._calls[rank]
        if (
            earlier := calls.get(value >> SOURCE_BITS if kind == Entry.RECEIVED else value)
        ) is None:
            return
        if kind == Entry.REFUSED:
            del calls[value]
        elif kind == Entry.DROPPED:
            earlier.dropped = True
        elif kind == Entry.CONNECTS:
            earlier.connects = True
        elif kind == Entry.RECEIVED:
            self._learn_source(earlier, value % (1 << SOURCE_BITS))
        elif earlier.waited_at is None:
            earlier.waited_at = position

    def _learn_source(self, receive: IssuedCall, source: int) -> None:
        receive.source = source
        calls = reversed(self._calls[receive.rank].values())
        for later in itertools.takewhile(lambda each: each is not receive, calls):
            call = later.call
            is_rival = (call.family, call.peer) == (Family.RECV, source)
            # Both were open at once, and gloo may serve the one that names its sender first.
            if is_rival and (call.group, call.tag) == (receive.call.group, receive.call.tag):
                receive.order_unknown = later.order_unknown = True
