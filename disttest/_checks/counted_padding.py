"""An evaluation that counts the samples which a sampler repeats to give all ranks as many."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import WARNING, Finding
from disttest._protocol.events import Observation
from disttest._protocol.training import CountedPadding

_ADVICE = (
    "Give each rank `range(rank, len(dataset), world_size)` as its sampler, and reduce a sum and "
    "a count",
    "Or gather the results and cut them to the dataset's length, as `gather_for_metrics` does",
)


def _run(evidence: Evidence) -> Iterator[Finding]:
    ranks_by_pass = collections.defaultdict(list)
    for rank, counted in evidence.observed(CountedPadding):
        ranks_by_pass[counted].append(rank)
    for counted, ranks in ranks_by_pass.items():
        summary = (
            f"this evaluation counts the sampler's padding: it repeats {counted.padding} of the "
            f"{counted.samples} samples so that all ranks get as many, and the results go into "
            f"the {counted.operation}{wording.at(counted.reduced_at)}"
        )
        yield Finding(WARNING, tuple(ranks), counted.site, summary, advice=_ADVICE)


CHECK = Check(
    "the padding of evaluations",
    _run,
    kinds=(WARNING,),
    effect=Effect.WARNS,
    needs=(Observation.DATA,),
)
