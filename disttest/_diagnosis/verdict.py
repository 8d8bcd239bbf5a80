"""The verdict on a step, and what the end of its gang adds to it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Sequence

from disttest._diagnosis import failures, hangs
from disttest._evidence.finding import Finding
from disttest._evidence.records import RankRecord, Rules
from disttest._evidence.rows import Row
from disttest._frozen import frozen
from disttest._protocol.events import Health
from disttest._trace.matching import Matching


class Outcome(enum.Enum):
    """What a step came to."""

    PASSED = enum.auto()
    SKIPPED = enum.auto()
    FAILED = enum.auto()


@frozen
class Verdict:
    """The outcome of one step, with its causes and all that they were found in."""

    outcome: Outcome
    records: Sequence[RankRecord]
    matching: Matching
    rules: Rules
    causes: Sequence[Finding] = ()
    """The first cause comes first."""
    rows: Sequence[Row] = ()
    health: Health = Health.BROKEN
    warnings: Sequence[Finding] = ()
    allowed: Sequence[Finding] = ()
    """The findings that the user has excused."""
    not_checked: Sequence[Finding] = ()
    """The checks that could not look, in a step that has failed anyway."""
    xfail_reason: str | None = None
    aftermath: Sequence[Finding] = ()
    """Those of the causes that came in teardown, but cannot be put down to the first failure."""
    undecided: str | None = None
    """Why a dry run could not judge the test."""
    starter: RankRecord | None = None
    """That of the test which started these ranks itself. It has their output."""

    @classmethod
    def of(cls, cause: Finding, rules: Rules, records: Sequence[RankRecord] = ()) -> Verdict:
        """A failure that does not lie in the ranks' calls."""
        return cls(Outcome.FAILED, records or [RankRecord(0)], Matching(0, []), rules, [cause])

    @property
    def failed(self) -> bool:
        return self.outcome is Outcome.FAILED

    @property
    def headline(self) -> str:
        return self.causes[0].headline(self.rules)

    @property
    def independent_causes(self) -> list[Finding]:
        """All that an xfail or a retry would have to cover."""
        return [*(cause for cause in self.causes if not cause.is_consequence), *self.aftermath]

    @property
    def stopper(self) -> Finding | None:
        """The cause that ends the whole run, if one does."""
        for cause in self.causes:
            ends_run = isinstance(cause, failures.Exceptions) and cause.first.ends_run
            if ends_run or isinstance(cause, hangs.Interruption | failures.HostLost):
                return cause
        return None

    def with_cause(self, cause: Finding) -> Verdict:
        """For a fault that only the controller can see."""
        return Verdict(Outcome.FAILED, self.records, self.matching, self.rules, [cause])

    def led_by(self, leading: Iterable[Finding]) -> Verdict:
        """A plain failure, in which those causes come first and stand on their own."""
        leading = list(leading)
        rest = [cause for cause in self.causes if not any(cause is each for each in leading)]
        first = [cause.as_consequence(False) for cause in leading]
        return dataclasses.replace(self, causes=[*first, *rest], xfail_reason=None, aftermath=())

    def followed_by(self, ending: Verdict) -> Verdict:
        """This failure, with what went wrong when its gang ended. No xfail covers that."""
        later = [cause.as_consequence() for cause in ending.causes]
        own = [new for new, old in zip(later, ending.causes, strict=True) if not old.is_consequence]
        merged = dataclasses.replace(
            self, causes=[*self.causes, *later], aftermath=[*self.aftermath, *own]
        )
        return merged.led_by(own) if self.xfail_reason is not None and own else merged
