"""Places the shards of a hand-written split, for `assert_matches_reference`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy
import torch

from disttest._platform import shards
from disttest._platform.shards import Place

# Training has moved the two models apart by their round-off, or by the bug that is to be shown.
_TOLERANCES = (shards.EXACT, 1e-2, 0.3)


class PlainShards:
    """Where one rank's shards lie in the reference's tensors."""

    def __init__(self) -> None:
        self.held: dict[str, tuple[list[int] | int, int]] = {}
        """By tensor, the slices that it has, or their count if all are alike; and the whole's."""
        self._places: dict[str, Place] = {}

    def cut(self, label: str, own: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        """The part of the whole that belongs with this rank's tensor, or else all of it.

        A label ends in a parameter's name. A parameter must come before its gradient.
        """
        if (dim := shards.split_dim(own.shape, whole.shape)) is None:
            return whole
        name = label.rpartition(" ")[2]
        rows, all_rows = _rows(own, dim), _rows(whole, dim)
        place = self._places.get(name)
        if place is None and own.dim() == 1:
            module = name.rpartition(".")[0]
            siblings = (p for key, p in self._places.items() if key.rpartition(".")[0] == module)
            indices = shards.like_sibling(len(rows), len(all_rows), siblings)
            place = None if indices is None else Place(dim, indices, len(all_rows))
        if place is None and shards.is_uniform(all_rows):
            self.held[label] = len(rows), len(all_rows)
            return whole.narrow(dim, 0, len(rows))
        if place is None:
            found = (shards.find(rows, all_rows, each) for each in _TOLERANCES)
            indices = next((each for each in found if each is not None), None)
            if (
                indices := shards.by_likeness(rows, all_rows) if indices is None else indices
            ) is None:
                return whole
            place = Place(dim, indices, len(all_rows))
        self._places[name], self.held[label] = place, (place.indices.tolist(), place.length)
        return whole.index_select(dim, torch.from_numpy(place.indices))


def left_out(held: Iterable[tuple[list[int] | int, int]]) -> str | None:
    """Takes what each rank holds of one tensor, and says what none does."""
    slices, lengths = zip(*held, strict=True)
    placed = {index for each in slices if isinstance(each, list) for index in each}
    missing = lengths[0] - len(placed) - sum(each for each in slices if isinstance(each, int))
    return f"no rank has {missing} of the reference's {lengths[0]} slices" if missing > 0 else None


def _rows(tensor: torch.Tensor, dim: int) -> shards.Array:
    moved = tensor.movedim(dim, 0)
    real = torch.view_as_real(moved) if moved.is_complex() else moved
    return numpy.asarray(real.double().unsqueeze(-1).flatten(1))
