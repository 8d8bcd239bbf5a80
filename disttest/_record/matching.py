"""Finds each parameter of a rank in the reference, whatever its name and however it is split."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from disttest._platform import shards
from disttest._platform.shards import Place
from disttest._record.sketch import Sketch

# For the gap between two gradients, which is 1 less the cosine of their angle.
_SAME_DIRECTION, _UNRELATED, _NAME_WEIGHT = 1e-6, 0.2, 4


class Parameter(NamedTuple):
    """What a parameter is known by."""

    weights: Sketch
    gradient: Sketch | None


class Match(NamedTuple):
    """Where a rank's parameter is in the reference."""

    name: str
    place: Place | None = None
    """None if it is the whole."""


def match(own: Mapping[str, Parameter], reference: Mapping[str, Parameter]) -> dict[str, Match]:
    """By the rank's names. Those that cannot be placed are left out.

    Values come before names, since the stages of a pipeline and experts are often numbered anew.
    """
    found: dict[str, Match] = {}
    homes: dict[str, str] = {}  # The reference's path for each of the rank's modules.
    places: dict[str, list[Place]] = collections.defaultdict(list)
    # Matrices first: a vector of zeros or ones is placed by the other parameters of its module.
    for name in sorted(own, key=lambda name: len(own[name].weights.shape) < 2):
        paths = paths_to(name)
        renamed = (homes[path] + name.removeprefix(path) for path in paths if path in homes)
        expected = next((each for each in renamed if each in reference), name)
        best = _best(own[name], expected, reference, places[paths[0]], paths[0] in homes)
        if best is not None:
            found[name] = best
            places[paths[0]] += [best.place] if best.place else []
            homes = dict(zip(paths, paths_to(best.name), strict=False)) | homes
        elif expected in reference and reference[expected].weights.shape == own[name].weights.shape:
            found[name] = Match(expected)
    return found


def module_paths(
    matches: Sequence[Mapping[str, Match]], reference: Iterable[str]
) -> list[dict[str, str]]:
    """For each rank, the reference's path for each of its modules that does all the same work.

    That is one with all the parameters. Or, as with experts and their router, the ranks have all
    between them, and some in common. The stages of a pipeline do not.
    """
    counts = collections.Counter(path for name in reference for path in paths_to(name))
    by_rank = [collections.defaultdict[tuple[str, str], set[str]](set) for _ in matches]
    for held, own in zip(by_rank, matches, strict=True):
        for name, found in own.items():
            for pair in zip(paths_to(name), paths_to(found.name), strict=False):
                held[pair].add(found.name)

    def is_whole(pair: tuple[str, str], names: set[str]) -> bool:
        every = [held[pair] for held in by_rank if pair in held]
        is_shared = pair[1] and set.intersection(*every)  # Stages may tie weights of the root.
        return len(names.union(*every) if is_shared else names) >= counts[pair[1]]

    return [dict(pair for pair, names in held.items() if is_whole(pair, names)) for held in by_rank]


def paths_to(name: str) -> list[str]:
    """Those of the modules around a parameter, from the inside out."""
    return [*(name[: at + 1] for at in reversed(range(len(name))) if name[at] == "."), ""]


def _best(
    own: Parameter,
    expected: str,
    reference: Mapping[str, Parameter],
    siblings: list[Place],
    is_module_known: bool,
) -> Match | None:
    """Of several with the same values, the expected one, unless the gradient speaks for another."""
    scored = []
    for name in sorted(reference, key=lambda name: name != expected):
        for each in _matches(own, name, reference[name], siblings if name == expected else []):
            gap = 1 - _likeness(own, reference[name], each.place)
            if name == expected and (gap < _SAME_DIRECTION or (is_module_known and "." in name)):
                return each
            scored.append((min(gap / _NAME_WEIGHT, _UNRELATED) if name == expected else gap, each))
    return min(scored, key=lambda each: each[0])[1] if scored else None


def _matches(own: Parameter, name: str, other: Parameter, siblings: list[Place]) -> Iterator[Match]:
    """One if the other has those values."""
    shape = other.weights.shape
    if own.weights.shape == shape:
        if (own.weights - other.weights).norm <= shards.EXACT * other.weights.norm:
            yield Match(name)
        return
    dim = shards.split_dim(own.weights.shape, shape)
    if dim is None or not other.weights.has_rows(dim):
        return
    rows, whole = own.weights.rows(dim, shape), other.weights.rows(dim, shape)
    indices = shards.like_sibling(len(rows), len(whole), siblings) if len(shape) == 1 else None
    if indices is None or not (rows == whole[indices]).all():
        found = shards.find(rows, whole)
        if found is not None and len(rows) and shards.is_uniform(whole):
            found = shards.like_sibling(len(rows), len(whole), siblings)
            if found is None and own.gradient and other.gradient:
                gradients = (each.rows(dim, shape) for each in (own.gradient, other.gradient))
                found = shards.by_likeness(*gradients)
        indices = indices if found is None else found
    if indices is not None:
        yield Match(name, Place(dim, indices, len(whole)))


def _likeness(own: Parameter, other: Parameter, place: Place | None) -> float:
    if own.gradient is None or other.gradient is None:
        return float(own.gradient is other.gradient)
    if place is None:
        scale = own.gradient.norm * other.gradient.norm
        return own.gradient.dot(other.gradient) / scale if 0 < scale < float("inf") else 0.0
    rows, whole = (
        each.rows(place.dim, other.weights.shape) for each in (own.gradient, other.gradient)
    )
    return shards.likeness(rows, whole[place.indices])
