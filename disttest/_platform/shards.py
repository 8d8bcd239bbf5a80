"""Finds where a plain tensor that is a shard lies in the whole, by its values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

Array = numpy.ndarray[Any, Any]

EXACT = 1e-5
_MOST_STARTS = 32
_LEAST_TELLING_ROW = 4
_MOST_FUSED = 4
_LEAST_LIKENESS = 0.8


class Place(NamedTuple):
    """The slices of the whole tensor that a shard has, in its own order."""

    dim: int
    indices: Array
    length: int
    """That of the whole, along `dim`."""


def split_dim(shard: Sequence[int], whole: Sequence[int]) -> int | None:
    """The dimension along which one could be cut from the other, if there is one."""
    if len(shard) != len(whole):
        return None
    dims = [dim for dim in range(len(whole)) if shard[dim] != whole[dim]]
    return dims[0] if len(dims) == 1 and shard[dims[0]] < whole[dims[0]] else None


def is_uniform(rows: Array) -> bool:
    """Whether its slices are all alike, so that values cannot tell a place."""
    return bool(numpy.abs(rows - rows[:1]).max(initial=0) <= EXACT * numpy.abs(rows).max(initial=0))


def find(shard: Array, whole: Array, tolerance: float = EXACT) -> Array | None:
    """The indices of the shard's rows among the whole's, in as few runs as can be.

    A fused QKV has three runs. `tolerance` is relative to the norm of a usual row.
    """
    limit = tolerance**2 * numpy.square(whole, dtype=float).sum() / len(whole)
    is_free = numpy.ones(len(whole), bool)

    def run_from(start: int, rest: Array) -> tuple[int, float]:
        count = min(len(rest), len(whole) - start)
        gaps = numpy.square(whole[start : start + count] - rest[:count]).sum(1)
        fits = (gaps <= limit) & is_free[start : start + count]
        length = count if fits.all() else int(fits.argmin())
        return length, -float(gaps[:length].sum())

    found: list[int] = []
    runs = 0
    while len(rest := shard[len(found) :]):
        gaps = numpy.where(is_free, numpy.square(whole - rest[0]).sum(1), numpy.inf)
        starts = numpy.flatnonzero(gaps <= limit)
        starts = starts[numpy.argsort(gaps[starts], kind="stable")[:_MOST_STARTS]]
        if not len(starts):
            return None
        (length, _), start = max(((run_from(at, rest), at) for at in starts.tolist()), key=_first)
        found += range(start, start + length)
        is_free[start : start + length] = False
        runs += 1
    # Single numbers can be found one by one in any long vector.
    is_chance = whole.shape[1] < _LEAST_TELLING_ROW and runs > max(1, len(shard) // 2)
    return None if is_chance else numpy.array(found, int)


def like_sibling(length: int, whole_length: int, siblings: Iterable[Place]) -> Array | None:
    """A bias is split as its weight is."""
    fitting = (
        each for each in siblings if (len(each.indices), each.length) == (length, whole_length)
    )
    return next((each.indices for each in fitting), None)


def by_likeness(shard: Array, whole: Array) -> Array | None:
    """The even split whose rows point most nearly as the shard's do, such as its gradient's."""
    scored = [(likeness(shard, whole[each]), each) for each in _even_splits(len(shard), len(whole))]
    score, indices = max(scored, key=_first, default=(0.0, None))
    return indices if score > _LEAST_LIKENESS else None


def likeness(a: Array, b: Array) -> float:
    """The cosine of their angle. 0 if either is zero or not finite."""
    a, b = a.astype(float).ravel(), b.astype(float).ravel()
    scale = float(numpy.sqrt((a @ a) * (b @ b)))
    return float(a @ b) / scale if 0 < scale < numpy.inf else 0.0


def _even_splits(length: int, whole_length: int) -> Iterator[Array]:
    for blocks in range(1, _MOST_FUSED + 1) if length and whole_length % length == 0 else ():
        if length % blocks == 0:
            parts = numpy.arange(whole_length).reshape(blocks, whole_length // length, -1)
            yield from (parts[:, at].ravel() for at in range(parts.shape[1]))


def _first(pair: tuple[Any, Any]) -> Any:
    return pair[0]
