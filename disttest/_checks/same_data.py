"""Ranks that average their gradients, and to which a DataLoader gives the same batches."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._protocol.training import Fed

_ADVICE = (
    "Give the DataLoader a DistributedSampler, with this rank's place among those ranks. With "
    "accelerate or Fabric, pass the loader to `prepare` or `setup_dataloaders`",
    "Split an IterableDataset by rank yourself, as `split_dataset_by_node` does",
    "If the test means to feed all ranks alike, give its marker allow=['SameData']",
)


def _run(evidence: Evidence) -> Iterator[Finding]:
    """The first such pass. Ranks whose models get different slices of a batch are right."""
    alike: dict[object, dict[int, Fed]] = collections.defaultdict(dict)
    for rank, fed in evidence.observed(Fed):
        if fed.is_whole or fed.inputs is not None:
            alike[fed.members, fed.batches, fed.is_whole or fed.inputs][rank] = fed
    for by_rank in alike.values():
        fed = by_rank[first := min(by_rank)]
        if by_rank.keys() - fed.partners - {first}:
            summary = (
                f"this DataLoader gave the same batches, {fed.count} in a row, to "
                f"{wording.ranks(by_rank)}, which average their gradients and so do one rank's work"
            )
            yield Finding("SameData", tuple(by_rank), fed.site, summary, advice=_ADVICE)
            return


CHECK = Check(
    "the data of each rank",
    _run,
    kinds=("SameData",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.DATA, Observation.REPLICAS),
)
