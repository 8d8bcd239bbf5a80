"""Calls on a group that has been destroyed."""

from __future__ import annotations

from collections.abc import Iterator

from disttest import errors
from disttest._checks._check import Check, Effect
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation


def _run(evidence: Evidence) -> Iterator[Finding]:
    stale = [each for own in evidence.matching.calls for each in own if each.call.group_destroyed]
    if stale:
        call = stale[0].call
        yield Finding(
            "ProcessGroupNotFound",
            tuple({each.rank: None for each in stale if each.call.site == call.site}),
            call.site,
            f"{call.operation} on a group that has been destroyed",
            error=errors.ProcessGroupNotFound(None, None),
        )


CHECK = Check(
    "calls on destroyed groups",
    _run,
    kinds=("ProcessGroupNotFound",),
    effect=Effect.LEFT_OVER,
    needs=(Observation.CALLS, Observation.GROUPS),
    keeps=lambda matched: matched.call.group_destroyed and matched.origins,
)
