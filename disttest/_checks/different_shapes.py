"""Calls whose tensors have one element count, but several shapes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import WARNING, Finding
from disttest._protocol.events import Observation
from disttest._trace.calls import OLDER_NAMES, Call
from disttest._trace.matching import MatchedCalls


def _run(evidence: Evidence) -> Iterator[Finding]:
    firsts = {key: each for each in evidence.matching.matches[::-1] if (key := _key(each))}
    for matched in firsts.values():
        table = evidence.rows_of(matched)
        calls = [(row, row.call) for row in table if row.call]
        shapes = "; ".join(
            f"{wording.ranks(row.ranks)} {wording.tensors(call)}{wording.at(row.site)}"
            for row, call in calls
        )
        summary = f"{calls[0][1].operation} has one element count in several shapes: {shapes}"
        remedy = "Give the tensor one shape on every rank"
        yield Finding(WARNING, table[0].ranks, matched.call.site, summary, advice=(remedy,))


def _key(matched: MatchedCalls) -> Hashable:
    if matched.is_uniform or matched.guessed or matched.disagreement:
        return None
    calls = [part.call for part in matched.parts]
    even = all(call.counts is not None and len(call.counts) == 1 for call in calls)
    # Kindred operations, such as the two forms of all_gather, may well differ in shape.
    names = {OLDER_NAMES.get(call.operation, call.operation) for call in calls}
    alike = len(names) == 1 or calls[0].point_to_point
    return even and alike and len(set(map(_squeezed, calls))) > 1 and matched.origins


def _squeezed(call: Call) -> Hashable:
    """A dimension of one puts no element in another place."""
    return tuple(tuple(size for size in shape if size != 1) for shape in call.shapes)


CHECK = Check(
    "shapes", _run, kinds=(WARNING,), effect=Effect.WARNS, needs=(Observation.CALLS,), keeps=_key
)
