"""One pass over a DataLoader: its sampler, its batches, and what became of them."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from disttest._observer.training.contents import Contents, contents_of
from disttest._observer.training.samplers import Samplers, is_plain
from disttest._protocol.training import Fed, Share
from disttest._trace.calls import Site

MOST_BATCHES = 64


class Shuffle:
    """The order in which a DistributedSampler gives a pass."""

    def __init__(self, sampler: DistributedSampler[Any], outermost: object, first: bytes) -> None:
        self.epoch = sampler.epoch
        self.weights: int | None = None
        """A checksum of the model's, when the pass began."""
        self._settings = (sampler.seed, sampler.rank, len(sampler), type(outermost))
        self._sampler = weakref.ref(sampler)
        self._is_plain = is_plain(sampler)
        self._first = first

    def repeats(self, earlier: Shuffle) -> bool:
        """Not if the weights have gone back too, as in a test of resuming."""
        is_replay = self.weights is not None and self.weights == earlier.weights
        return self.epoch == earlier.epoch and not is_replay

    def follows(self, other: Shuffle | None) -> bool:
        """Whether this is a later pass of the same sampler, or in an order that it has given.

        Another sampler may be for other data, and a subclass may shuffle in its own way.
        """
        if other is None:
            return False
        sampler = self._sampler()
        is_known = self._is_plain and sampler is not None and sampler is other._sampler()
        return self._settings == other._settings and (is_known or self._first == other._first)


class Pass:
    """What is known of a pass. Only its first batches are read."""

    def __init__(
        self,
        samplers: Samplers,
        batch: object,
        site: Site | None,
        seed: object,
        share: Share | None,
    ) -> None:
        """Two passes compare equal only with the same `seed`. With None, only one batch is read."""
        self.site = site
        self.drawn = self.used = 0
        self.fed = 0
        """The forward passes that came straight after one of its batches."""
        self.is_exhausted = self.is_trained = self.is_evaluated = self.is_listed = False
        self.groups: set[tuple[int, ...]] = set()
        """Those in which gradients were averaged."""
        self.partners: set[int] = set()
        self.is_read = seed is not None
        own, self._length = samplers.distributed, samplers.batches
        self.shuffle: Shuffle | None = None
        # With one batch a pass, the order changes nothing.
        if own is not None and getattr(own, "shuffle", False) and self._length != 1:
            self.shuffle = Shuffle(own, samplers.outermost, contents_of(batch).digest)
        self.samples, self.padding = samplers.padding()
        self._share = share
        start = repr((seed, getattr(own, "rank", None))).encode()
        self._batches, self._inputs = (hashlib.sha1(start, usedforsecurity=False) for _ in range(2))
        self._first_batch = self._first_input = b""
        self._batches_vary = self._inputs_vary = False
        self._largest: dict[bytes, tuple[int, int]] = {}
        """By the digest of a batch's largest tensor, the batch's number and that tensor's size."""
        self._inputs_read = 0
        self._whole: set[int] = set()
        """The batches that the model got whole, to judge by sizes."""

    @property
    def reads_inputs(self) -> bool:
        return self.is_read and self._inputs_read < MOST_BATCHES

    def add_batch(self, batch: object) -> None:
        self.drawn += 1
        self.is_exhausted = self.drawn == self._length  # Lightning asks for no further batch.
        if self.is_read and self.drawn <= MOST_BATCHES:
            contents = contents_of(batch)
            self._batches.update(contents.digest)
            digest, size = contents.largest
            self._largest.setdefault(digest, (self.drawn, size))
            self._first_batch = self._first_batch or contents.digest
            self._batches_vary |= contents.digest != self._first_batch

    def add_inputs(self, contents: Contents) -> None:
        if not self.reads_inputs:
            return
        self._inputs_read += 1
        self._inputs.update(contents.digest)
        self._first_input = self._first_input or contents.digest
        self._inputs_vary |= contents.digest != self._first_input

    @staticmethod
    def note_whole(sources: list[Pass], zipped: list[Pass], inputs: Contents) -> None:
        """Notes the batches that a forward pass got concatenated, or alone.

        One that is an argument beside another loader's may be context that all ranks must share.
        """
        sizes = [[size for _, size in each._largest.values()] or [-1] for each in sources]
        totals = sizes[0] if len(sizes) == 1 else [sum(each[-1] for each in sizes)]
        if not set(totals).isdisjoint(inputs.sizes.values()):
            for each in sources:
                each._whole.add(each.drawn)
        elif len(given := [each for each in zipped if each._batches_in(inputs)]) == 1:
            given[0]._whole |= given[0]._batches_in(inputs)

    def _batches_in(self, inputs: Contents) -> set[int]:
        return {self._largest[each][0] for each in inputs.sizes if each in self._largest}

    def reports(self) -> Iterator[Fed | Share]:
        """No `Fed` for constant data, which is the same however it is split."""
        if self._share is not None:
            yield self._share
        count = min(self.drawn, MOST_BATCHES)
        inputs = self._inputs.digest() if self._inputs_vary else None
        is_whole = len(self._whole) > max(1, min(count, self.fed) / 4)
        is_whole &= 3 * self.used > 2 * self.drawn  # Or the ranks may take the batches in turn.
        partners, batches = frozenset(self.partners), self._batches.digest()
        for members in self.groups if self._batches_vary else ():
            yield Fed(self.site, members, partners, count, batches, inputs, is_whole)
