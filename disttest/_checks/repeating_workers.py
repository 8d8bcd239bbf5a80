"""A DataLoader whose workers each give all the batches of an IterableDataset."""

from __future__ import annotations

from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._protocol.training import Fed

_ADVICE = (
    "Each worker iterates over its own copy of an IterableDataset. In `__iter__`, split or seed "
    "it by `torch.utils.data.get_worker_info().id` as well as by rank",
)


def _run(evidence: Evidence) -> Iterator[Finding]:
    if repeats := [(rank, fed) for rank, fed in evidence.observed(Fed) if fed.copies > 1]:
        first = repeats[0][1]
        ranks = tuple(sorted({rank for rank, fed in repeats if fed.site == first.site}))
        summary = (
            f"the {first.copies} workers of this DataLoader gave the same batches, so the model "
            f"was trained on each {first.copies} times in a row"
        )
        yield Finding("SameData", ranks, first.site, summary, advice=_ADVICE)


CHECK = Check(
    "the data of each worker",
    _run,
    kinds=("SameData",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.DATA,),
)
