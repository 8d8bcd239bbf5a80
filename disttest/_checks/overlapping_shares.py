"""Ranks that split a data set by their own means, each after a shuffle of its own."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence

from disttest._checks._check import Check, Effect
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._protocol.training import Taken

_ADVICE = (
    "Shuffle with one seed on all ranks, such as the epoch, and only then take this rank's share. "
    "Sort what comes from a set or a folder",
)
_FEWEST_SHARED = 6
_TOLERANCE = 0.1


def _run(evidence: Evidence) -> Iterator[Finding]:
    """The first such pass at each line."""
    passes: dict[object, dict[int, Taken]] = collections.defaultdict(dict)
    counts = collections.Counter[object]()
    for rank, taken in evidence.observed(Taken):
        counts[rank, taken.site] += 1
        if taken.samples:
            passes[taken.site, taken.basis, counts[rank, taken.site]][rank] = taken
    findings: dict[object, Finding] = {}
    for by_rank in passes.values():
        # Ranks that split a model have one share.
        shares = list({frozenset(each.samples): each for each in by_rank.values()}.values())
        if counted := _overlap(shares):
            summary = (
                "their shares of this DataLoader overlap, and so leave samples out: of the "
                "{} that they took in one pass, only {} differ".format(*counted)
            )
            site = shares[0].site
            finding = Finding("SamplerMismatch", tuple(by_rank), site, summary, advice=_ADVICE)
            findings.setdefault(site, finding)
    yield from findings.values()


def _overlap(shares: list[Taken]) -> tuple[int, int] | None:
    """How many samples they took, and how many differ, if no legal way to sample explains it."""
    count, taken = len(shares), [_unpadded(each.samples) for each in shares]
    total, distinct = sum(map(len, taken)), len(set[Hashable]().union(*taken))
    repeats = total - sum(len(set(each)) for each in taken)
    shared = total - repeats - distinct
    # Samples that are drawn with replacement, or made up, recur within a rank too.
    is_chance = shared < (_FEWEST_SHARED + 3 * repeats) * max(count - 1, 1)
    left_out = len(shares[0].samples) + shares[0].others - distinct
    is_padding = bool(shares[0].others) and 3 * left_out < 2 * shared
    # Fewer differ if each rank takes them all, and more if each draws a few at random.
    is_a_split = abs(distinct / total - (1 - (1 - 1 / count) ** count)) < _TOLERANCE
    if is_chance or is_padding or not is_a_split:
        return None
    pairs = itertools.combinations(taken, 2)
    return None if all(itertools.starmap(_have_one_order, pairs)) else (total, distinct)


def _unpadded(samples: Sequence[Hashable]) -> Sequence[Hashable]:
    """Without the repeats at its end."""
    *_, last = dict.fromkeys(samples)
    return samples[: samples.index(last) + 1]


def _have_one_order(one: Sequence[Hashable], other: Sequence[Hashable]) -> bool:
    """As with repeated augmentation, or with data that a formula gives."""
    places = {sample: place for place, sample in enumerate(other)}
    shared = [places[each] for each in one if each in places]
    return shared == sorted(shared)


CHECK = Check(
    "the overlap of the ranks' data",
    _run,
    kinds=("SamplerMismatch",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.DATA,),
)
