"""Asynchronous calls whose completion the test never made sure of."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import WARNING, Finding
from disttest._protocol.events import Observation
from disttest._trace.calls import Site


def _run(evidence: Evidence) -> Iterator[Finding]:
    ranks_by_call: dict[tuple[str, Site | None], dict[int, None]] = collections.defaultdict(dict)
    for record in evidence.records:
        for call in record.finished.never_waited if record.finished else ():
            ranks_by_call[call.operation, call.site][record.rank] = None
    for (operation, site), ranks in ranks_by_call.items():
        summary = f"the test never waited for this {operation}"
        remedy = "Keep the call's handle, and wait for it"
        yield Finding(WARNING, tuple(ranks), site, summary, advice=(remedy,))


CHECK = Check(
    "calls that nothing waits for",
    _run,
    kinds=(WARNING,),
    effect=Effect.WARNS,
    needs=(Observation.CALLS, Observation.WAITS),
)
