"""The calls that the ranks of a test have issued, read from their journals."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol

from disttest._trace import streams
from disttest._trace.calls import Call
from disttest._trace.file_history import FileHistory
from disttest._trace.journal import DESCRIPTIONS_KEPT, SOURCE_BITS, Entry, decode
from disttest._trace.matching import IssuedCall, MatchedCalls, Matching
from disttest._trace.pairing import Pairing, queue_of
from disttest._trace.saves import Saves

# So many of a rank's last calls stay although they have met their partners: for reports, and
# because a later entry may yet refer to them.
RECENT_CALLS = 1024
# A reader that has been held up catches up in pieces, and forgets between them.
_MOST_READ_AT_ONCE = 1 << 15


class JournalReader(Protocol):
    """The reading end of a rank's journal."""

    @property
    def length(self) -> int: ...

    def read(self, start: int, end: int) -> Sequence[int]: ...


class CallHistory:
    """The calls of the running test that still matter: the unmatched, the notable, the recent."""

    def __init__(
        self, size: int, notable: Callable[[MatchedCalls], Hashable], recent: int = RECENT_CALLS
    ) -> None:
        """`notable` gives a key for calls that a check will need. The first with each key stay."""
        self.lengths = [0] * size
        """How far each journal has been read."""
        self._notable = notable
        self._recent = recent
        self._described: list[dict[int, Call]] = [{} for _ in range(size)]
        self._oldest_described = [0] * size
        self._interned: dict[Call, Call] = {}
        self.start_over()

    def start_over(self) -> None:
        """Forgets all calls. A gang goes on to its next test only if everything was matched."""
        self.pairing = Pairing()
        self.files = FileHistory(len(self.lengths))
        self.saves = Saves()
        self._calls: list[dict[int, IssuedCall]] = [{} for _ in self.lengths]
        self._matches: dict[IssuedCall, MatchedCalls] = {}
        self._counts = [0] * len(self.lengths)
        self._batches = [0] * len(self.lengths)
        self._kept = 0
        self._matching: Matching | None = None

    def __len__(self) -> int:
        return len(self._matches)

    def describe(self, rank: int, number: int, call: Call) -> None:
        if len(self._interned) > DESCRIPTIONS_KEPT:
            self._interned.clear()
        # Ranks that run the same line then share one object, which is quick to compare.
        self._described[rank][number] = self._interned.setdefault(call, call)

    def read(self, journals: Sequence[JournalReader]) -> bool:
        """Returns whether there was anything new."""
        before, ends = self.lengths[:], [journal.length for journal in journals]
        while sum(map(self._read_some, itertools.count(), journals, ends)):
            self.forget_settled()
        self.files.after_reading(self.matching)
        return self.lengths != before

    def add(self, rank: int, position: int, call: Call) -> IssuedCall:
        self._counts[rank] = ordinal = self._counts[rank] + 1
        waited_at = position if call.blocking else None
        self._calls[rank][position] = issued = IssuedCall(rank, position, call, ordinal, waited_at)
        if call.batched:
            issued.batch = self._batches[rank]
        self._matches[issued], self._matching = self.pairing.add(issued), None
        return issued

    def match_of(self, issued: IssuedCall) -> MatchedCalls | None:
        """The call with its partners so far. None if it is settled and forgotten."""
        return self._matches.get(issued)

    def learn_source(self, receive: IssuedCall, source: int) -> None:
        """Pairs a receive from any source with that rank's message."""
        if receive.source is not None:
            return
        self.pairing.remove(receive, self._matches[receive])
        receive.source = source
        rivals = self._later_in_queue(receive)
        with self._unpaired(rivals):
            self._matches[receive] = self.pairing.add(receive)
        for rival in rivals:
            # Both were open at once, and gloo may serve the one that names its sender first.
            if rival.call.peer is not None:
                receive.order_unknown = rival.order_unknown = True

    def matching(self) -> Matching:
        if self._matching is None:
            matches = self.pairing.snapshot(dict.fromkeys(self._matches.values()))
            self._matching = Matching(len(self.lengths), matches)
        return self._matching

    def forget_settled(self) -> None:
        """Drops the calls that no verdict needs. It waits until the history has doubled."""
        if len(self) <= 2 * max(self._kept, 2 * self._recent * len(self._calls)):
            return
        cycle = streams.find_cycle(self.matching())
        in_cycle = cycle.matches if cycle else set()
        keys: set[Hashable] = set()
        forgotten = []
        for matched in self.matching().matches:
            if matched in in_cycle or not self._is_settled(matched):
                continue
            if (key := self._notable(matched)) and key not in keys:
                keys.add(key)
                continue
            forgotten.append(matched)
            for part in matched.parts:
                del self._calls[part.rank][part.position], self._matches[part]
        self.files.before_forgetting(self.matching(), forgotten)
        self._kept, self._matching = len(self), None

    def _is_settled(self, matched: MatchedCalls) -> bool:
        return not (matched.absent or matched.awaits_source) and not any(
            part.connects or part.ordinal > self._counts[part.rank] - self._recent
            for part in matched.parts
        )

    def _read_some(self, rank: int, journal: JournalReader, end: int) -> int:
        """Returns how many entries it has read."""
        start, described = self.lengths[rank], self._described[rank]
        for word in (
            journal.read(start, min(end, start + _MOST_READ_AT_ONCE)) if start < end else ()
        ):
            position, (kind, value) = self.lengths[rank], decode(word)
            if kind == Entry.BATCH:
                self._batches[rank] = position
            elif kind != Entry.ISSUED:
                self._amend(rank, position, kind, value)
            elif value in described:
                self.add(rank, position, described[value])
                while self._oldest_described[rank] < value - DESCRIPTIONS_KEPT:
                    described.pop(self._oldest_described[rank], None)
                    self._oldest_described[rank] += 1
            else:  # Its description is still on the way.
                break
            self.lengths[rank] += 1
        return self.lengths[rank] - start

    def _amend(self, rank: int, position: int, kind: int, value: int) -> None:
        calls = self._calls[rank]
        earlier = calls.get(value >> SOURCE_BITS if kind == Entry.RECEIVED else value)
        if earlier is None:
            return
        self._matching = None
        if kind == Entry.REFUSED:
            with self._unpaired(self._later_in_queue(earlier)):
                self.pairing.remove(earlier, self._matches.pop(calls.pop(value)))
        elif kind == Entry.RECEIVED:
            self.learn_source(earlier, value % (1 << SOURCE_BITS))
        elif kind == Entry.FAILED:
            earlier.failed_at = position
        elif kind == Entry.DROPPED:
            earlier.dropped = True
        elif kind == Entry.CONNECTS:
            earlier.connects = True
        elif kind == Entry.MAKES_COMMUNICATOR:
            earlier.connects = earlier.makes_communicator = True
        elif earlier.waited_at is None:
            earlier.waited_at = position

    def _later_in_queue(self, issued: IssuedCall) -> list[IssuedCall]:
        queue, newest_first = queue_of(issued), reversed(self._calls[issued.rank].values())
        later = itertools.takewhile(lambda each: each is not issued, newest_first)
        return [each for each in later if queue_of(each) == queue][::-1]

    @contextlib.contextmanager
    def _unpaired(self, newest: list[IssuedCall]) -> Iterator[None]:
        """Takes the last calls of a queue out, so that the one before them can be changed."""
        for issued in reversed(newest):
            self.pairing.remove(issued, self._matches[issued])
        yield
        for issued in newest:
            self._matches[issued] = self.pairing.add(issued)
        self._matching = None
