"""A tensor's values as a record keeps them: all of a small one, and projections of a large one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy
import torch

from disttest._platform.shards import Array

WHOLE = -1
MOST_KEPT_WHOLE = 4096
_PROJECTIONS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Sketch:
    """A linear image of a tensor, which keeps norms, ratios and the places of its slices.

    For each dimension of a large tensor it has a few sums of each slice, under random signs. So
    every element counts, and the sketches of a DTensor's parts add up to that of the whole.
    """

    shape: tuple[int, ...]
    arrays: dict[int, Array]
    """By dimension, a row for each slice. Or the tensor itself, under WHOLE."""

    @classmethod
    def whole(cls, array: Array) -> Sketch:
        return cls(array.shape, {WHOLE: array})

    @classmethod
    def of(
        cls, local: torch.Tensor, shape: Sequence[int], places: Sequence[torch.Tensor] | None = None
    ) -> Sketch:
        """That of a tensor which is zero but for `local`, whose indices are `places`."""
        shape = tuple(shape)
        if is_kept_whole(shape):
            array = local.to("cpu", copy=True).numpy()
            if places is not None and array.shape != shape:
                array, part = numpy.zeros(shape, array.dtype), array
                array[numpy.ix_(*(each.numpy() for each in places))] = part
            return cls.whole(array)
        arrays = {}
        for dim, length in enumerate(shape):
            rows = _project(local, dim, shape, places)
            arrays[dim] = numpy.zeros((length, _PROJECTIONS), rows.dtype)
            arrays[dim][slice(None) if places is None else places[dim].numpy()] = rows
        return cls(shape, arrays)

    def has_rows(self, dim: int) -> bool:
        return WHOLE in self.arrays or dim in self.arrays

    def rows(self, dim: int, whole_shape: Sequence[int]) -> Array:
        """A row for each slice along `dim`, in the form that a tensor of that shape would have."""
        if (array := self.arrays.get(WHOLE)) is None:
            return self.arrays[dim]
        if is_kept_whole(whole_shape):
            rest = math.prod(self.shape[:dim] + self.shape[dim + 1 :])
            return numpy.moveaxis(array, dim, 0).reshape(self.shape[dim], rest)
        return _project(torch.from_numpy(array), dim, self.shape, None)

    @classmethod
    def from_rows(cls, rows: Array, dim: int, shape: tuple[int, ...]) -> Sketch:
        if not is_kept_whole(shape):
            return cls(shape, {dim: rows})
        moved = rows.reshape(shape[dim], *shape[:dim], *shape[dim + 1 :])
        return cls.whole(numpy.moveaxis(moved, 0, dim))

    def __add__(self, other: Sketch) -> Sketch:
        return Sketch(self.shape, {key: a + b for key, a, b in self._pairs(other)})

    def __sub__(self, other: Sketch) -> Sketch:
        return Sketch(self.shape, {key: a - b for key, a, b in self._pairs(other)})

    def __mul__(self, factor: float) -> Sketch:
        return Sketch(self.shape, {key: each * factor for key, each in self.arrays.items()})

    def zeros(self) -> Sketch:
        return Sketch(self.shape, {key: numpy.zeros_like(a) for key, a in self.arrays.items()})

    def finite(self) -> Sketch:
        """With zero for each NaN and infinity."""
        arrays = {key: numpy.where(numpy.isfinite(a), a, 0) for key, a in self.arrays.items()}
        return Sketch(self.shape, arrays)

    @property
    def is_lost(self) -> bool:
        """Whether it says nothing of some finite elements. One infinity spoils all sums with it."""
        if (array := self.arrays.get(WHOLE)) is None:
            return not math.isfinite(self.norm)
        return bool(array.size and numpy.isnan(array).all())

    def like(self, other: Sketch) -> Sketch:
        """With only the projections that the other has too."""
        if self.arrays.keys() == other.arrays.keys():
            return self
        return Sketch(self.shape, {key: own for key, own, _ in self._pairs(other)})

    def dot(self, other: Sketch) -> float:
        sums = [numpy.multiply(a, b, dtype=float).sum() for _, a, b in self._pairs(other)]
        return float(sum(sums)) / len(sums)

    @functools.cached_property
    def norm(self) -> float:
        return math.sqrt(self.dot(self))

    def _pairs(self, other: Sketch) -> list[tuple[int, Array, Array]]:
        return [
            (key, a, other.arrays[key]) for key, a in self.arrays.items() if key in other.arrays
        ]


def is_kept_whole(shape: Sequence[int]) -> bool:
    return len(shape) < 2 or math.prod(shape) <= MOST_KEPT_WHOLE


def _project(
    local: torch.Tensor, dim: int, shape: Sequence[int], places: Sequence[torch.Tensor] | None
) -> Array:
    def signs(other: int) -> torch.Tensor:
        every = _signs(other, shape[other])
        return (every if places is None else every[places[other]]).to(local)

    *others, longest = sorted({*range(len(shape))} - {dim}, key=lambda each: shape[each])
    with torch.autocast(local.device.type, enabled=False):
        result = local.movedim((dim, *others, longest), tuple(range(len(shape)))) @ signs(longest)
        for other in reversed(others):
            result = (result * signs(other)).sum(-2)
    return (result / math.sqrt(_PROJECTIONS)).cpu().numpy()


@functools.lru_cache(maxsize=64)
def _signs(dim: int, length: int) -> torch.Tensor:
    bits = numpy.random.default_rng(dim).integers(2, size=(length, _PROJECTIONS))
    return torch.from_numpy((2 * bits - 1).astype(numpy.float32))
