"""One pass over a DataLoader: its sampler, its batches, and what became of them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from disttest._observer.training.contents import Contents, contents_of, ends_of
from disttest._observer.training.samplers import Samplers
from disttest._observer.training.selections import Selection
from disttest._observer.training.shuffles import Shuffle
from disttest._protocol.training import Fed, Share, Taken
from disttest._trace.calls import Site

MOST_BATCHES = 64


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
        self.drawn = self.used = self.evaluated = 0
        self.fed = 0
        """The forward passes that came straight after one of its batches."""
        self.is_exhausted = self.is_trained = self.is_listed = False
        self.groups: set[tuple[int, ...]] = set()
        """Those in which gradients were averaged."""
        self.partners: set[int] = set()
        self.is_read = seed is not None
        own, self._length = samplers.distributed, samplers.batches
        self.shuffle: Shuffle | None = None
        # With one batch a pass, the order changes nothing.
        if samplers.by_epoch is not None and self._length != 1:
            self.shuffle = Shuffle(samplers, contents_of(batch).digest)
        self.samples, self.padding = samplers.padding()
        self.selection: Selection | None = None
        self._share, self._streams = share, samplers.streams
        start = repr((seed, getattr(own, "rank", None))).encode()
        self._batches: list[bytes] = []
        self._start, self._inputs = start, hashlib.sha1(start, usedforsecurity=False)
        self._first_input = b""
        self._inputs_vary = False
        self._tensors: set[bytes] = set()
        self._largest: dict[bytes, int] = {}
        """Each batch's number, by the digest of its largest tensor."""
        self._sizes = [-1]
        """Those of the largest tensors."""
        self._inputs_read = 0
        self._whole: set[int] = set()
        """The batches that the model got whole. Without another loader, a size shows that."""

    @property
    def reads_inputs(self) -> bool:
        return self.is_read and self._inputs_read < MOST_BATCHES

    def add_indices(self, given: object) -> None:
        """It takes what the loader's sampler yields."""
        if self.selection and self.selection.is_drawn:
            self.selection.add(given)
        if self.shuffle:
            self.shuffle.add(given)

    def add_batch(self, batch: object) -> None:
        self.drawn += 1
        self.is_exhausted = self.drawn == self._length  # Lightning asks for no further batch.
        if self.is_read and self.drawn <= MOST_BATCHES:
            contents = contents_of(batch)
            self._batches.append(contents.digest)
            digest, size = contents.largest
            self._tensors.update(contents.sizes)
            self._largest.setdefault(digest, self.drawn)
            self._sizes.append(size)

    def add_inputs(self, contents: Contents, is_only_source: bool) -> None:
        self._inputs_read += 1
        self._inputs.update(contents.digest)
        self._first_input = self._first_input or contents.digest
        self._inputs_vary |= contents.digest != self._first_input
        if is_only_source and any(size in self._sizes for size in contents.sizes.values()):
            self._whole.add(self.drawn)

    def find_among(self, others: list[Pass], inputs: object, contents: Contents) -> None:
        """Notes its batch if a forward pass gets it concatenated with theirs, or without theirs.

        As an argument beside theirs, it may be context that all ranks must share.
        """
        sizes = {size for digest, size in contents.sizes.items() if digest not in self._tensors}
        is_alone = all(sizes.isdisjoint(each._sizes) for each in others if each is not self)
        found = [*ends_of(inputs, self._sizes[-1]), *(contents.sizes if is_alone else ())]
        self._whole.update(self._largest[each] for each in found if each in self._largest)

    def reports(self) -> Iterator[Fed | Share | Taken]:
        """No `Fed` for constant data, which is the same however it is split."""
        if self._share is not None:
            yield self._share
        # One that a rank read alone counts as a source of the next forward pass, but of no other.
        if self.selection is not None and self.used > 1:
            yield self.selection.report(self.site, self.is_exhausted)
        count = min(self.drawn, MOST_BATCHES)
        inputs = self._inputs.digest() if self._inputs_vary else None
        is_whole = len(self._whole) > max(1, min(count, self.fed) / 4)
        is_whole &= 3 * self.used > 2 * self.drawn  # Or the ranks may take the batches in turn.
        partners, batches = frozenset(self.partners), contents_of([self._start, *self._batches])
        copies = self._copies()
        for members in self.groups if len(set(self._batches)) > 1 else ():
            yield Fed(self.site, members, partners, count, batches.digest, inputs, is_whole, copies)

    def _copies(self) -> int:
        """The workers take turns, so the first one's batch begins each round."""
        batches, turns = self._batches, max(self._streams, 1)
        is_repeated = all(each == batches[at - at % turns] for at, each in enumerate(batches))
        return turns if is_repeated else 1
