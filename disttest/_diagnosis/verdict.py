"""The verdict on a step, and what the end of its gang adds to it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence

from disttest._diagnosis import causes
from disttest._diagnosis.causes import Cause, Doubt
from disttest._dry_run.messages import Undecided
from disttest._evidence.records import RankRecord, Rules
from disttest._evidence.rows import Row
from disttest._protocol.events import Health
from disttest._trace.matching import Matching


class Outcome(enum.Enum):
    """What a step came to."""

    PASSED = enum.auto()
    SKIPPED = enum.auto()
    FAILED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The outcome of one step, with its causes and all that they were found in."""

    outcome: Outcome
    records: Sequence[RankRecord]
    matching: Matching
    rules: Rules
    causes: Sequence[Cause] = ()
    """The first cause comes first."""
    rows: Sequence[Row] = ()
    health: Health = Health.BROKEN
    doubts: Sequence[Doubt] = ()
    has_gaps: bool = False
    """Whether some calls were lost before they were read."""
    xfail_reason: str | None = None
    aftermath: Sequence[Cause] = ()
    """Those of the causes that came in teardown, but cannot be put down to the first failure."""
    undecided: Mapping[Undecided, Sequence[int]] = dataclasses.field(default_factory=dict)
    """Why a dry run could not judge the test, with the ranks that had each need."""

    @property
    def failed(self) -> bool:
        return self.outcome is Outcome.FAILED

    @property
    def independent_causes(self) -> list[Cause]:
        """All that an xfail or a retry would have to cover."""
        return [*(cause for cause in self.causes if not cause.is_consequence), *self.aftermath]

    @property
    def stopper(self) -> Cause | None:
        """The cause that ends the whole run, if one does."""
        for cause in self.causes:
            ends_run = isinstance(cause, causes.Exceptions) and cause.first.ends_run
            if ends_run or isinstance(cause, causes.Interruption | causes.HostLost):
                return cause
        return None

    def with_cause(self, cause: Cause) -> Verdict:
        """For a fault that only the controller can see."""
        return Verdict(Outcome.FAILED, self.records, self.matching, self.rules, [cause])

    def led_by(self, leading: Iterable[Cause]) -> Verdict:
        """A plain failure, in which those causes come first and stand on their own."""
        leading = list(leading)
        rest = [cause for cause in self.causes if not any(cause is each for each in leading)]
        first = [dataclasses.replace(cause, is_consequence=False) for cause in leading]
        return dataclasses.replace(self, causes=[*first, *rest], xfail_reason=None, aftermath=())

    def followed_by(self, ending: Verdict) -> Verdict:
        """This failure, with what went wrong when its gang ended. No xfail covers that."""
        later = [dataclasses.replace(cause, is_consequence=True) for cause in ending.causes]
        own = [new for new, old in zip(later, ending.causes, strict=True) if not old.is_consequence]
        merged = dataclasses.replace(
            self, causes=[*self.causes, *later], aftermath=[*self.aftermath, *own]
        )
        return merged.led_by(own) if self.xfail_reason is not None and own else merged
