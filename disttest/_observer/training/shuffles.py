"""Tells whether two passes of a sampler that shuffles by the epoch have one order."""

from __future__ import annotations

import weakref

from disttest._observer.training.samplers import Samplers, is_plain
from disttest._observer.training.selections import indices_in

_FEWEST_INDICES = 8
_MOST_INDICES = 256


class Shuffle:
    """The order in which such a sampler gives a pass."""

    def __init__(self, samplers: Samplers, first_batch: bytes) -> None:
        sampler = samplers.by_epoch
        self.epoch, self.name = int(sampler.epoch), type(sampler).__name__
        self.weights: int | None = None
        """A checksum of the model's, when the pass began."""
        self._is_plain = is_plain(sampler)
        settings = (sampler.seed, sampler.rank) if self._is_plain else None
        self._settings = (settings, samplers.batches, type(samplers.outermost))
        self._sampler = weakref.ref(sampler)
        self._first_batch = first_batch
        self._indices: list[int] = []

    def add(self, given: object) -> None:
        if not self._is_plain and len(self._indices) < _MOST_INDICES:
            self._indices += indices_in(given) or ()

    def follows(self, other: Shuffle | None) -> bool:
        """Whether this is a later pass of the same sampler, or of another for the same data."""
        if other is None or self._settings != other._settings:
            return False
        is_same = (sampler := self._sampler()) is not None and sampler is other._sampler()
        return is_same or self._first_batch == other._first_batch

    def has_epoch_of(self, earlier: Shuffle) -> bool:
        """Not if the weights have gone back too, as in a test of resuming."""
        is_replay = self.weights is not None and self.weights == earlier.weights
        return self.epoch == earlier.epoch and not is_replay

    def has_order_of(self, earlier: Shuffle) -> bool:
        """At one epoch, a sampler of the program's own may yet shuffle anew."""
        same = [a == b for a, b in zip(self._indices, earlier._indices, strict=False)]
        is_no_chance = len(same) >= _FEWEST_INDICES or self._first_batch == earlier._first_batch
        return self._is_plain or (all(same) and is_no_chance)
