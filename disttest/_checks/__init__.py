"""The checks. Each is one module, which reads the evidence of a step and touches no process."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import functools
import importlib
import pkgutil
from collections.abc import Hashable, Iterable, Iterator

from disttest._checks._check import Check
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import NOT_CHECKED, Finding, not_checked
from disttest._protocol.events import BlindSpot
from disttest._trace.matching import MatchedCalls

# No module here finds these kinds, since they take several runs of a test.
_OF_SEVERAL_RUNS = ("ResumeMismatch", "TrainingMismatch")
_RANK_DID_NOT_PASS = (
    *("AssertionError", "Deadlock", "Failed", "HostLost", "Interrupted", "MissedFault"),
    *("NoSurvivor", "OperationTimeout", "PartialSkip", "ProcessFailure"),
)


@functools.cache
def all_checks() -> dict[str, Check]:
    """The checks by the names of their modules, in the order of those."""
    names = sorted(each.name for each in pkgutil.iter_modules(__path__) if each.name[0] != "_")
    return {name: importlib.import_module(f"{__name__}.{name}").CHECK for name in names}


def notable(matched: MatchedCalls) -> Hashable:
    """The key under which a call history keeps old calls for the checks. None if none does."""
    keys = [check.keeps(matched) for check in all_checks().values() if check.keeps]
    if matched.has_failed:  # It may excuse later calls.
        return *keys, tuple((part.call.chain, part.failed_at is None) for part in matched.parts)
    return tuple(keys) if any(keys) else None


def blind_spots(evidence: Evidence) -> Iterator[Finding]:
    """A NotChecked for each thing that ranks could not observe, and that a check needs."""
    ranks_by_spot: dict[BlindSpot, list[int]] = collections.defaultdict(list)
    for record in evidence.records:
        for spot in record.result.blind_spots if record.result else ():
            ranks_by_spot[spot].append(record.rank)
    for spot, ranks in ranks_by_spot.items():
        checks = [each for each in all_checks().values() if spot.observation in each.needs]
        # The check that rests on the most is the one that a reader knows best.
        checks.sort(key=lambda each: (each.effect.value, -len(each.needs)))
        first, *others = (each.subject for each in checks)
        finding = not_checked(first, tuple(ranks), spot.site, spot.reason, spot.remedy)
        details = [f"Nor could it check: {'; '.join(others)}."] if others else []
        yield dataclasses.replace(finding, details=details)


def refusal_to_allow(kinds: Iterable[str]) -> str | None:
    """Why one of those kinds cannot be allowed, if one cannot."""
    of_checks = (kind for check in all_checks().values() for kind in check.kinds)
    known = sorted({NOT_CHECKED, *_OF_SEVERAL_RUNS, *of_checks})
    if (kind := next((each for each in kinds if each not in known), None)) is None:
        return None
    if kind in _RANK_DID_NOT_PASS:
        return f"{kind} means that a rank did not pass. To expect that, use pytest.mark.xfail"
    close = difflib.get_close_matches(kind.title(), known, 1)
    choice = f"Did you mean {close[0]}?" if close else f"These can be allowed: {', '.join(known)}"
    return f"no check finds {kind!r}. {choice}"
