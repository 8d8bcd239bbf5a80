"""A sampler that shuffles by the epoch, and is trained on twice at one epoch."""

from __future__ import annotations

from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._protocol.training import RepeatedShuffle

_ADVICE = ("Call sampler.set_epoch(epoch) before each epoch's loop over the DataLoader",)


def _run(evidence: Evidence) -> Iterator[Finding]:
    if repeats := list(evidence.observed(RepeatedShuffle)):
        first = repeats[0][1]
        summary = (
            f"a shuffling {first.sampler} was trained on again at epoch {first.epoch}, so each "
            "rank got the same samples in the same order as before"
        )
        ranks = tuple(rank for rank, each in repeats if each == first)
        yield Finding("SameShuffle", ranks, first.site, summary, advice=_ADVICE)


CHECK = Check(
    "the shuffles of each epoch",
    _run,
    kinds=("SameShuffle",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.DATA,),
)
