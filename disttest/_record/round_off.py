"""The measured tolerance: what a change of the first weights in their last place does to a run."""

from __future__ import annotations

import collections
import functools
import math
import statistics
from typing import NamedTuple

import numpy

from disttest._record.perturbation import Perturbation
from disttest._record.sketch import Sketch, is_kept_whole
from disttest._record.training import Kind, Training

FLOAT32 = float(numpy.finfo(numpy.float32).eps)
_LEAST_FACTOR, MOST_FACTOR = 3.0, 16.0
# Above this relative round-off, the least factor applies.
_COARSE = 1e-2
_FURTHER_UNITS = 8
_NEARBY_STEPS = 2
# Of the round-off of nearby steps. Times the least factor, a lost or doubled tensor still shows.
_MOST_BORROWED = 0.3
# A tracked value may not depend on the weights, and then its round-off cannot be measured.
_LEAST_OF_TRACKED = 64 * FLOAT32


class Difference(NamedTuple):
    """How far a tensor is from the reference's. All sizes are relative to the norm of that."""

    size: float
    round_off: float
    limit: float
    ratio: float | None = None
    """The constant factor between them, if that explains the difference."""

    @property
    def is_real(self) -> bool:
        return self.size > self.limit


def perturbations(epsilon: float) -> list[Perturbation]:
    """Those of the runs that measure the round-off."""
    return [Perturbation(seed, epsilon) for seed in (1, 2)]


def further_perturbations(epsilon: float) -> list[Perturbation]:
    """Those that a difference must outlast.

    Round-off may tip a ReLU or a router. Of two opposite moves, one tips whatever is that close.
    """
    return [
        Perturbation(seed, epsilon * _FURTHER_UNITS ** (epsilon <= FLOAT32)) for seed in (3, -3)
    ]


class RoundOff:
    """The round-off of each tensor of a reference, at each step."""

    def __init__(self, reference: Training) -> None:
        self.reference = reference
        self._epsilon = reference.record.epsilon or FLOAT32
        self._gaps: dict[tuple[Kind, str, int], float] = collections.defaultdict(float)
        self._sizes: dict[tuple[Kind, str, int], float] = {}
        """The gaps, relative to the norms that are finite and not zero."""
        self._settings: dict[tuple[int, str, str], float] = collections.defaultdict(float)
        self._usual = functools.cache(self._median)

    def add(self, perturbed: Training) -> None:
        """Takes in a run on as many ranks as the reference's, with a perturbation."""
        self._usual.cache_clear()
        logs = (each.record.ranks[0].steps for each in (self.reference, perturbed))
        for step, moved in zip(*logs, strict=False):
            for name, settings in step.settings.items():
                for setting, value in settings.items():
                    if gap := abs(moved.settings.get(name, {}).get(setting, value) - value):
                        place = step.number, name, setting
                        self._settings[place] = max(self._settings[place], gap)
        for kind, named in self.reference.values.items():
            for name, series in named.items():
                for position in series:
                    own, other = (
                        _compared(each, kind, name, position)
                        for each in (self.reference, perturbed)
                    )
                    if own and other and own.shape == other.shape:
                        key = kind, name, position
                        self._gaps[key] = max(self._gaps[key], _distance(other, own))
                        if 0 < own.norm < math.inf:
                            self._sizes[key] = self._gaps[key] / own.norm

    def difference(self, kind: Kind, name: str, position: int, values: Sketch) -> Difference:
        """That of `values` from the reference's tensor, which must exist.

        Weights count by their change since the start: in bfloat16 that is below their round-off.
        """
        expected = _compared(self.reference, kind, name, position)
        assert expected is not None
        if values.shape != expected.shape:
            return Difference(math.inf, 0.0, 0.0)
        if kind is Kind.WEIGHTS:
            values -= self.reference.first(kind, name)[0].values
        expected = expected.like(values)
        noise, gap = self._noise(kind, name, position, _norm(expected)), _distance(values, expected)
        scale = _norm(expected) or noise or _norm(values) or 1.0
        factor = _LEAST_FACTOR * math.sqrt(_COARSE * scale / noise) if noise else 0.0
        limit = noise * min(MOST_FACTOR, max(_LEAST_FACTOR, factor))
        ratio = None
        if limit < gap < math.inf and 0 < expected.norm < math.inf and math.prod(values.shape) > 1:
            fit = values.dot(expected) / expected.norm**2
            if _distance(values, expected * fit) <= min(limit * max(1, abs(fit)), gap / 3):
                ratio = fit
        return Difference(gap / scale, noise / scale, limit / scale, ratio)

    def is_other_setting(self, step: int, name: str, key: str, value: float, usual: float) -> bool:
        """An optimizer or a scheduler may work one out from the loss, and so with round-off."""
        noise = max(self._settings.get((step, name, key), 0.0), FLOAT32 * abs(usual))
        return abs(value - usual) > MOST_FACTOR * noise

    def _noise(self, kind: Kind, name: str, position: int, norm: float) -> float:
        """A few runs may by chance leave a small tensor almost as it was, so there are floors."""
        gaps = [self._gaps.get((kind, name, position), 0.0)]
        if kind in (Kind.TRACKED, Kind.BUFFER):
            if own := self.reference.epsilons[kind, name]:
                gaps.append(norm * max(own, self._epsilon / 4, _LEAST_OF_TRACKED))
            return max(*gaps, self._gaps.get((kind, name, position - 1), 0.0))
        gaps += (norm * self._usual(kind, position), norm * self._epsilon / 2)
        if position:  # A router tips now and then, and a few runs may miss that in any one step.
            nearby = range(position - _NEARBY_STEPS, position + _NEARBY_STEPS + 1)
            largest = max(self._sizes.get((kind, name, each), 0.0) for each in nearby)
            gaps.append(norm * min(largest, _MOST_BORROWED))
        if kind in (Kind.WEIGHTS, Kind.UPDATE):  # One weight may be rounded the other way.
            weights = self.reference.copies(Kind.WEIGHTS, name, position)[0].values
            own = self.reference.epsilons[Kind.WEIGHTS, name]
            # Projections have a round-off of their own, which depends on how the tensor is split.
            is_exact = kind is Kind.UPDATE or is_kept_whole(weights.shape)
            least = min(own, FLOAT32) * (1 / 2 if is_exact else 8)
            share = max(own / math.sqrt(math.prod(weights.shape) or 1), least)
            gaps.append(_norm(weights) * share)
        return max(gaps)

    def _median(self, kind: Kind, position: int) -> float:
        keys = ((kind, name, position) for name in self.reference.values[kind])
        sizes = [self._sizes[key] for key in keys if key in self._sizes]
        return statistics.median_low(sizes) if sizes else 0.0


def _compared(training: Training, kind: Kind, name: str, position: int) -> Sketch | None:
    if not (copies := training.copies(kind, name, position)):
        return None
    if kind is Kind.WEIGHTS:
        return copies[0].values - training.first(kind, name)[0].values
    return copies[0].values


def _norm(values: Sketch) -> float:
    return values.norm if math.isfinite(values.norm) else values.finite().norm


def _distance(a: Sketch, b: Sketch) -> float:
    """Infinite unless they are NaN or infinite in the same places."""
    if math.isfinite(a.norm) and math.isfinite(b.norm):
        return (a - b).norm
    pairs = ((own, b.arrays[key]) for key, own in a.like(b).arrays.items())
    odd = ([numpy.where(numpy.isfinite(each), 0, each) for each in pair] for pair in pairs)
    is_alike = all(numpy.array_equal(own, other, equal_nan=True) for own, other in odd)
    return (a.finite() - b.finite()).norm if is_alike else math.inf
