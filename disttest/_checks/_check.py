"""What a check is."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterable

from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._frozen import frozen
from disttest._protocol.events import Observation
from disttest._trace.matching import MatchedCalls


class Effect(enum.Enum):
    """What a check's bugs do to a test, which decides where a report puts them."""

    DERAILS = enum.auto()
    """Every other failure is a consequence."""
    MAY_HANG = enum.auto()
    """They explain a deadlock, but no rank's own failure."""
    LEFT_OVER = enum.auto()
    """Any failure may cause them, so they count only if no rank has failed."""
    WRONG_DATA = enum.auto()
    """They explain a failed assertion, but neither a hang nor a death."""
    WARNS = enum.auto()
    """They fail the test only if a warning filter says so."""


@frozen
class Check:
    """One check. Each module of this package has one, named CHECK."""

    subject: str
    """Completes "could not check ..."."""
    run: Callable[[Evidence], Iterable[Finding]]
    """Gives nothing if all is fine; else its findings, or `not_checked` with the reason."""
    kinds: Collection[str]
    """Those of its findings that a user may allow."""
    effect: Effect
    needs: Collection[Observation]
    """If a rank could not observe one of these, the test is NotChecked."""
    keeps: Callable[[MatchedCalls], Hashable] | None = None
    """A key for calls that it needs however old they are. The first with each key are kept."""
    stops_test: Callable[[Evidence], bool] | None = None
    """Whether a test that is still running is certain to fail this check."""
