"""All that a verdict, and each check, can go by."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from disttest._evidence.caught_errors import CaughtErrors
from disttest._evidence.records import Halt, RankRecord, Rules
from disttest._evidence.rows import Row, of_calls, of_ranks
from disttest._evidence.waits import Waits
from disttest._protocol import events
from disttest._trace.file_conflicts import FileRace
from disttest._trace.matching import MatchedCalls, Matching
from disttest._trace.saves import SaveConflict

_Event = TypeVar("_Event", bound=events.Observed)


@dataclasses.dataclass
class Evidence:
    """All that is known of one step."""

    records: Sequence[RankRecord]
    matching: Matching
    rules: Rules
    halt: Halt | None = None
    file_races: Sequence[FileRace] = ()
    save_conflicts: Sequence[SaveConflict] = ()

    @functools.cached_property
    def waits(self) -> Waits:
        return Waits(self.records, self.matching, self.rules)

    @functools.cached_property
    def rows(self) -> list[Row]:
        """Where each rank is."""
        return of_ranks(self.records, self.waits.by_rank(), self.rules.is_dry_run)

    @functools.cached_property
    def caught_errors(self) -> CaughtErrors:
        return CaughtErrors(self.records, self.matching, self.ran_to_its_end)

    @property
    def ran_to_its_end(self) -> bool:
        """Whether no rank is still running, and none has failed."""
        return self.halt is None and not any(
            each.is_at_work or each.raised or self.rules.died_badly(each) for each in self.records
        )

    def observed(self, kind: type[_Event]) -> Iterator[tuple[int, _Event]]:
        """Each event of that class, with its rank."""
        for record in self.records:
            yield from ((record.rank, each) for each in record.observed if isinstance(each, kind))

    def agreeing_calls(self) -> Iterator[MatchedCalls]:
        """Those that all their ranks made, and in which the backend could see no difference."""
        matches = self.matching.matches
        return (each for each in matches if not (each.absent or each.disagreement))

    def rows_of(self, matched: MatchedCalls) -> list[Row]:
        return of_calls(matched, self.records)
