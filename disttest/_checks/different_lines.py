"""Reductions that the ranks call from different lines. A library's own calls are left out."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import WARNING, Finding
from disttest._protocol.events import Observation
from disttest._trace.calls import Family
from disttest._trace.matching import MatchedCalls

_REDUCTIONS = (Family.ALL_REDUCE, Family.REDUCE, Family.REDUCE_SCATTER)


def _run(evidence: Evidence) -> Iterator[Finding]:
    calls = list(evidence.agreeing_calls())[::-1]
    for matched in {sites: each for each in calls if (sites := _sites(each))}.values():
        table = evidence.rows_of(matched)
        lines = "; ".join(f"{wording.ranks(row.ranks)}{wording.at(row.site)}" for row in table)
        summary = f"{matched.call.operation} pairs up calls from different lines: {lines}"
        remedy = "Move the call out of the condition"
        yield Finding(WARNING, table[0].ranks, table[0].site, summary, advice=(remedy,))


def _sites(matched: MatchedCalls) -> Hashable:
    if matched.call.family not in _REDUCTIONS or matched.is_uniform:
        return None
    sites = frozenset(part.call.site for part in matched.parts if part.rank != part.call.root)
    return len(sites) > 1 and all(site and not site.via for site in sites) and sites


CHECK = Check(
    "the lines of reductions",
    _run,
    kinds=(WARNING,),
    effect=Effect.WARNS,
    needs=(Observation.CALLS,),
    keeps=_sites,
)
