"""Uses of a buffer while an asynchronous call has it."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol import events
from disttest._protocol.events import Observation

_ADVICE = (
    "Wait for the call's handle before this line",
    "Or give the call a tensor of its own, with clone()",
)


def _run(evidence: Evidence) -> Iterator[Finding]:
    alike: dict[object, dict[int, events.Raced]] = collections.defaultdict(dict)
    for rank, race in evidence.observed(events.Raced):
        alike[race.site, race.call.site].setdefault(rank, race)
    for by_rank in alike.values():
        race = next(iter(by_rank.values()))
        call = race.call
        name = f"i{call.operation}" if call.point_to_point else call.operation
        summary = (
            f"`{race.by}` {'writes' if race.writes else 'reads'} the "
            f"{'output' if race.is_output else 'input'} of the {name}{wording.at(call.site)}, "
            "which is still in flight"
        )
        details = ["Call chain of the use:", *wording.chain(race.chain)]
        details += [f"Call chain of the {name}:", *wording.chain(call.chain)]
        yield Finding(
            "BufferRace", tuple(by_rank), race.site, summary, details=details, advice=_ADVICE
        )


CHECK = Check(
    "races on buffers",
    _run,
    kinds=("BufferRace",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.CALLS, Observation.WAITS, Observation.TENSOR_USES),
)
