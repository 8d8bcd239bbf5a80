"""Ranks whose samplers leave samples out, mostly by splitting different orders of a data set."""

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

_Shares = Mapping[int, Sequence[Share]]
_Causes = Iterator[tuple[str, str]]
"""Each with its remedy."""

_ONE_SEED = (
    "Give DistributedSampler the same seed on all ranks, and set_epoch the same epoch. Lightning "
    "and Fabric take that seed from seed_everything"
)
_ONE_SUBSET = (
    "Give the sampler the same Subset on all ranks, and no share of one. For random_split, pass "
    "generator=torch.Generator().manual_seed(0)"
)
_ONE_SPLIT = "Give `prepare` or the Trainer a DataLoader without a DistributedSampler"
_ONE_LIST = (
    "Build the data set in one order on all ranks: sort what comes from a set or a folder, and "
    "give each shuffle or split a fixed seed"
)
_EVERY_SHARE = (
    "Give DistributedSampler the number of data-parallel ranks, and this rank's place among all "
    "of them, not LOCAL_RANK. Its defaults are right for DDP"
)
_FEWEST_SAMPLES, _BEYOND_CHANCE = 8, 12


def _run(evidence: Evidence) -> Iterator[Finding]:
    """The last loop for each cause, since an earlier one may only peek at a batch."""
    findings: dict[str, Finding] = {}
    loaders: dict[object, dict[int, list[Share]]] = collections.defaultdict(dict)
    for rank, share in evidence.observed(Share):
        loaders[share.site, share.samples, share.count].setdefault(rank, []).append(share)
    for by_rank in loaders.values():
        is_everyone = len(by_rank) == len(evidence.records) and not evidence.rules.is_dry_run
        causes = itertools.chain(
            _differences(by_rank), _reorderings(by_rank), _gaps(by_rank) if is_everyone else ()
        )
        for cause, remedy in itertools.islice(causes, 1):
            summary = f"their shares of this DataLoader leave samples out: {cause}"
            site = by_rank[min(by_rank)][0].site
            ranks = tuple(by_rank)
            findings[cause] = Finding("SamplerMismatch", ranks, site, summary, advice=(remedy,))
    yield from findings.values()


def _has_split_orders(shares: Iterable[Share]) -> bool:
    """Two orders with a share in common may each be split rightly, for two data sets or epochs."""
    taken: dict[Order, set[int]] = collections.defaultdict(set)
    for share in shares:
        taken[share.order].add(share.number)
    return any(one.isdisjoint(other) for one, other in itertools.combinations(taken.values(), 2))


def _differences(by_rank: _Shares) -> _Causes:
    if not _has_split_orders(itertools.chain(*by_rank.values())):
        return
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
            yield cause, remedy


def _reorderings(by_rank: _Shares) -> _Causes:
    """Those that leave a share of the lowest rank's order to nobody."""
    for nth in zip(*by_rank.values(), strict=False):
        shares = dict(zip(by_rank, nth, strict=True))
        lowest = min(shares)
        odd = {
            rank for rank, each in shares.items() if _is_reordered(shares[lowest].first, each.first)
        }
        taken = {each.number for rank, each in shares.items() if rank not in odd}
        if peers := [rank for rank in odd if shares[rank].number not in taken]:
            ranks = wording.ranks((lowest, min(peers)))
            yield f"{ranks} have the data set's samples in different orders", _ONE_LIST


def _is_reordered(one: Sequence[bytes], other: Sequence[bytes]) -> bool:
    """Not for data that each rank makes up, whose samples may agree by chance or by a formula."""
    places = {sample: place for place, sample in enumerate(other)}
    shared = [places[each] for each in dict.fromkeys(one) if each in places]
    repeats = len(one) - len(set(one)) + len(other) - len(places)
    enough = min(max(len(one), _FEWEST_SAMPLES), _BEYOND_CHANCE) + 3 * repeats
    return len(shared) >= enough and shared != sorted(shared)


def _gaps(by_rank: _Shares) -> _Causes:
    """Not if a rank goes through several shares, of which the test may stop short."""
    numbers = [{each.number for each in shares} for shares in by_rank.values()]
    count = by_rank[min(by_rank)][0].count
    if max(map(len, numbers)) == 1 and (taken := len(set[int]().union(*numbers))) < count:
        yield f"the sampler makes {count} shares, but the ranks take only {taken}", _EVERY_SHARE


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
