"""Ranks whose samplers take their shares from different orders of a data set."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._protocol.training import Order, Share

_ONE_SEED = (
    "Give DistributedSampler the same seed on all ranks, and set_epoch the same epoch. Lightning "
    "and Fabric take that seed from seed_everything"
)
_ONE_SUBSET = (
    "Give the sampler the same Subset on all ranks, and no share of one. For random_split, pass "
    "generator=torch.Generator().manual_seed(0)"
)
_ONE_SPLIT = "Give `prepare` or the Trainer a DataLoader without a DistributedSampler"


def _run(evidence: Evidence) -> Iterator[Finding]:
    loaders: dict[object, dict[int, list[Share]]] = collections.defaultdict(dict)
    for rank, share in evidence.observed(Share):
        loaders[share.site, share.samples, share.count].setdefault(rank, []).append(share)
    for by_rank in loaders.values():
        if _has_split_orders(itertools.chain(*by_rank.values())):
            yield from itertools.islice(_differences(by_rank), 1)


def _has_split_orders(shares: Iterable[Share]) -> bool:
    """Two orders with a share in common may each be split rightly, for two data sets or epochs."""
    taken: dict[Order, set[int]] = collections.defaultdict(set)
    for share in shares:
        taken[share.order].add(share.number)
    return any(one.isdisjoint(other) for one, other in itertools.combinations(taken.values(), 2))


def _differences(by_rank: Mapping[int, Sequence[Share]]) -> Iterator[Finding]:
    for pair in itertools.combinations(sorted(by_rank), 2):
        for one, other in zip(*(by_rank[rank] for rank in pair), strict=False):
            if one.number == other.number or one.order == other.order:
                continue
            if one.order.share != other.order.share:
                cause, remedy = "accelerate splits a DistributedSampler's share again", _ONE_SPLIT
            elif one.order.subset != other.order.subset:
                cause, remedy = f"{wording.ranks(pair)} split different Subsets", _ONE_SUBSET
            else:
                cause = f"rank {pair[0]} {_shuffling(one)}, but rank {pair[1]} {_shuffling(other)}"
                remedy = _ONE_SEED
            summary = f"their shares of this DataLoader leave samples out: {cause}"
            yield Finding("SamplerMismatch", tuple(by_rank), one.site, summary, advice=(remedy,))


def _shuffling(share: Share) -> str:
    if (seed := share.order.seed) is None:
        return "does not shuffle"
    return f"shuffles with seed {seed - share.epoch} at epoch {share.epoch}"


CHECK = Check(
    "the shares of the data",
    _run,
    kinds=("SamplerMismatch",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.DATA,),
)
