"""A new_group or split_group that some ranks did not call, and that no other one followed."""

from __future__ import annotations

from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import advice, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import WARNING, Finding
from disttest._protocol.events import Observation


def _run(evidence: Evidence) -> Iterator[Finding]:
    for matched in evidence.matching.matches:
        call = matched.call
        if matched.absent and (call.listed is not None or call.operation == "split_group"):
            summary = (
                f"{wording.ranks(matched.absent)} did not call this {wording.operation(call)}, so "
                "the next new_group would go wrong"
            )
            yield Finding(WARNING, matched.absent, call.site, summary, advice=advice.SAME_GROUPS)


CHECK = Check(
    "calls of new_group", _run, kinds=(WARNING,), effect=Effect.WARNS, needs=(Observation.GROUPS,)
)
