"""One run of a check, as the tensors that are compared."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from disttest._platform.shards import EXACT
from disttest._record.entries import Piece
from disttest._record.record import Record
from disttest._record.sketch import Sketch
from disttest._record.training import Kind, Training
from disttest._resume.untrained import Untrained


class Held(NamedTuple):
    """A tensor's name, with the rank whose own bits are meant. None stands for the whole tensor."""

    name: str
    rank: int | None

    def __str__(self) -> str:
        return self.name if self.rank is None else f"{self.name} on rank {self.rank}"


Tensors = dict[Held, int | list[Sketch]]
"""For a rank its checksum, and for a whole tensor its copies."""


@dataclasses.dataclass(frozen=True, eq=False)
class Recorded:
    """The record of a run, and one of the weights that it ended with."""

    record: Record
    last: Record
    untrained: Sequence[Untrained] = ()
    """By rank."""

    @property
    def size(self) -> int:
        return len(self.record.ranks)

    @functools.cached_property
    def training(self) -> Training:
        return Training(self.record)

    @functools.cached_property
    def has_plain_shards(self) -> bool:
        """Whether ranks hold different plain tensors under one name."""
        return any(
            len(copies) > 1
            for series in self.training.values[Kind.WEIGHTS].values()
            for position, copies in series.items()
            if position < self.record.steps  # Afterwards one rank may load the best weights.
        )

    def bits(self, field: str, number: int) -> Tensors:
        """Those of the pieces in one field of a step."""
        held: dict[int, dict[str, Piece]] = {
            rank: getattr(step, field) for rank, step in self.record.steps_at(number).items()
        }
        return {
            Held(name, rank): piece.checksum
            for rank, pieces in held.items()
            for name, piece in pieces.items()
        }

    def before_step(self, kind: Kind, number: int, by_rank: bool) -> Tensors:
        """The weights or the optimizer's state."""
        if by_rank and kind is Kind.WEIGHTS and number == self.record.steps:
            return self.bits("stepped", number - 1)
        if by_rank:
            return self.bits(kind.name.lower(), number)
        return {
            Held(name, None): [each.values for each in series[number]]
            for name, series in self.training.values[kind].items()
            if number in series
        }

    def last_bits(self, name: str) -> list[int | None]:
        """By rank, those of a weight as the program left it."""
        pieces = (log.end and log.end.last.weights.get(name) for log in self.record.ranks)
        return [each.checksum if each else None for each in pieces]

    def last_weights(self, by_rank: bool) -> Tensors:
        return Recorded(self.last, self.last).before_step(Kind.WEIGHTS, 0, by_rank)


def is_same(own: int | list[Sketch], other: int | list[Sketch]) -> bool:
    """The parts of a large tensor add up to a slightly different sketch at each world size."""
    if isinstance(own, int) or isinstance(other, int):
        return own == other
    first = other[0].finite()
    return all(
        each.shape == first.shape and (each.finite() - first).norm <= EXACT * first.norm
        for each in own
    )


def differing(own: Tensors, other: Tensors) -> list[Held]:
    """Those of `other` that `own` lacks, or has with other values."""
    return [key for key, each in other.items() if key not in own or not is_same(own[key], each)]
