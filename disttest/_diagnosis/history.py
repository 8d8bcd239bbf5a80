"""The operations that a gang has issued, read from the ranks' journals."""

from __future__ import annotations

from disttest._diagnosis.matching import IssuedCall, Matching
from disttest._protocol.calls import Call
from disttest._protocol.journal import Entry, Journal, JournalOverflow


class CallHistory:
    def __init__(self, size: int) -> None:
        self.issues: list[list[IssuedCall]] = [[] for _ in range(size)]
        self.lengths = [0] * size
        """How far each journal has been read."""
        self.has_gaps = False
        self._calls: list[dict[int, Call]] = [{} for _ in range(size)]
        self._interned: dict[Call, Call] = {}
        self._matching: Matching | None = None

    def describe(self, rank: int, number: int, call: Call) -> None:
        # Ranks that run the same line then share one object, which is quick to compare.
        self._calls[rank][number] = self._interned.setdefault(call, call)

    def read(self, rank: int, journal: Journal) -> bool:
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
            if not self._enter(rank, position, kind, value):
                break  # Its description is still on the way.
            self.lengths[rank] = position + 1
        return True

    def matching(self) -> Matching:
        self._matching = self._matching or Matching(self.issues)
        return self._matching

    def discrepancies(self) -> Matching:
        """Quicker than `matching`, for it leaves out what is plainly in order."""
        return Matching(self.issues, agreeing=False)

    def start_over(self) -> None:
        """A gang goes on to its next step only if everything was matched."""
        self.issues = [[] for _ in self.issues]
        self._matching = None

    def _enter(self, rank: int, position: int, kind: int, value: int) -> bool:
        issues = self.issues[rank]
        if kind == Entry.ISSUED:
            if (call := self._calls[rank].get(value)) is None:
                return False
            issues.append(IssuedCall(rank, position, call, position if call.blocking else None))
        elif earlier := next((one for one in reversed(issues) if one.position == value), None):
            if kind == Entry.REFUSED:
                issues.remove(earlier)
            elif earlier.waited_at is None:
                earlier.waited_at = position
        return True
