"""One reason for which a step failed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from disttest import errors
from disttest._diagnosis import states, wording
from disttest._protocol import events
from disttest._protocol.calls import Site


@dataclasses.dataclass(frozen=True)
class Cause:
    ranks: tuple[int, ...]
    kind: str
    summary: str
    site: Site | None = None
    details: Sequence[str] = ()
    error: errors.DistributedError | None = None
    advice: Sequence[str] = ()
    """Replaces the error's own suggestions."""
    raised: events.Raised | None = None
    time: float = 0.0
    rows: Sequence[states.Row] = ()
    """Replaces the table of where the ranks were at the end."""
    is_consequence: bool = False
    can_be_expected: bool = True
    """Whether an xfail mark covers it."""
    is_unexpected_pass: bool = False
    """It stands only if the expected failure comes on no other rank and in no later phase."""

    @property
    def suggestions(self) -> Sequence[str]:
        return self.advice or (self.error.recovery_suggestions() if self.error else ())

    @property
    def is_users_own(self) -> bool:
        """Whether it is a fault even in a gang whose collectives no longer work."""
        if self.raised is None:
            return self.kind == "ProcessFailure"
        return not self.raised.lost_peer and not self.error

    def headline(self, single_process: bool = False) -> str:
        who = "" if single_process else f"{wording.ranks(self.ranks)}: "
        summary = self.summary.strip().partition("\n")[0][:400]
        return f"{who}{self.kind}{wording.at(self.site)}{': ' if summary else ''}{summary}"
