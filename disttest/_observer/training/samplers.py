"""How a DataLoader's samplers split a data set among the ranks."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from torch.utils import data
from torch.utils.data import DistributedSampler, Subset

from disttest._observer.training.contents import contents_of
from disttest._observer.training.datasets import length_of, samples_of
from disttest._observer.training.selections import Selection
from disttest._protocol.training import Order, Share
from disttest._torch import hooks, training
from disttest._trace.calls import Site

_MOST_INDICES = 64
_MOST_READINGS = 3  # For a peek at a batch, an epoch, and one after a reshuffle.


class Samplers:
    """Those of one pass. The outermost may be accelerate's BatchSamplerShard."""

    def __init__(self, iterator: object) -> None:
        chain = training.samplers_of(iterator)
        self.outermost, self._innermost = chain[0], chain[-1]
        self.distributed = next((s for s in chain if isinstance(s, DistributedSampler)), None)
        self.by_epoch: Any = next(filter(_shuffles_by_epoch, chain), None)
        self.batches = length_of(self.outermost)
        is_shard = all(hasattr(self.outermost, name) for name in ("even_batches", "process_index"))
        self._shard = self.outermost if is_shard else None
        self._is_wrapped = any(type(each) is not data.BatchSampler for each in chain[:-1])
        self._dataset, workers = hooks.DATASET.of(iterator), hooks.WORKER_COUNT.of(iterator)
        self._is_stream = isinstance(self._dataset, data.IterableDataset)
        self.streams: int = workers * self._is_stream
        """The workers that each iterate over a copy of the data set."""

    def padding(self) -> tuple[int, int]:
        """The number of samples, and that of the repeats which make the ranks' shares equal."""
        own, shard = self.distributed, self._shard
        if own is not None:
            samples = length_of(getattr(own, "dataset", None))
            return samples, max(0, getattr(own, "total_size", 0) - samples) if samples else 0
        # It fills the last batch too.
        if shard is not None and shard.even_batches and shard.batch_size and not shard.drop_last:
            ranks = 1 if shard.split_batches else shard.num_processes
            return (samples := length_of(self._innermost)), -samples % (shard.batch_size * ranks)
        return 0, 0

    def share(
        self, site: Site | None, read: MutableMapping[object, list[tuple[bytes, ...]]]
    ) -> Share | None:
        """None if nothing splits the data, or something does in its own way.

        `read` keeps each reading of the first samples of a sampler's data set, which is slow.
        """
        own, shard = self.distributed, self._shard
        seed, epoch, place, inner = None, 0, None, None
        dataset = getattr(self._innermost, "data_source", None)
        if own is not None and is_plain(own):
            dataset, epoch, place = own.dataset, int(own.epoch), (own.num_replicas, own.rank)
            seed = int(own.seed) + epoch if own.shuffle else None
        if shard is not None and shard.num_processes > 1:
            inner, place = place and int(place[1]), (shard.num_processes, shard.process_index)
        if place is None:
            return None
        samples, subset = _whole_and_subset(dataset)
        order = Order(seed, subset, inner)
        readings = read.setdefault(shard if own is None else own, [])
        if len(readings) < _MOST_READINGS:
            readings.append(samples_of(dataset, length_of(dataset)) if place[0] > 1 else ())
        return Share(site, samples, int(place[0]), int(place[1]), epoch, order, readings[-1])

    def selection(self) -> Selection | None:
        """None if `share` tells all, or if the sampler is meant to draw at random."""
        inner, planned = self._innermost, None
        kind = type(inner)
        is_random = kind is data.WeightedRandomSampler or (
            kind is data.RandomSampler
            and (inner.replacement or inner.num_samples != length_of(inner.data_source))
        )
        is_split = self.distributed is not None and is_plain(self.distributed)
        if self._is_stream or is_random or is_split:
            return None
        if kind in (data.SequentialSampler, data.RandomSampler):
            if self._shard is not None:
                return None
            planned = range(len(inner))
        elif kind in (list, range, data.SubsetRandomSampler):
            planned = getattr(inner, "indices", inner)
        is_batched = planned is inner is self.outermost  # It may be a list of batches.
        return Selection(self._dataset, None if self._is_wrapped or is_batched else planned)


def is_plain(sampler: Any) -> bool:
    return type(sampler).__iter__ is DistributedSampler.__iter__


def _shuffles_by_epoch(sampler: object) -> bool:
    """As a DistributedSampler does, and the many samplers that are modelled on it."""
    if not hasattr(type(sampler), "set_epoch"):
        return False
    epoch, shuffle = (getattr(sampler, name, None) for name in ("epoch", "shuffle"))
    return hasattr(epoch, "__index__") and not callable(shuffle) and bool(shuffle)


@training.unobserved()
def _whole_and_subset(dataset: object) -> tuple[int, bytes]:
    """The length of the data set behind any Subsets, and a digest of their indices."""
    indices = []
    while type(dataset) is Subset:
        indices += [dataset.indices[at] for at in range(min(len(dataset), _MOST_INDICES))]
        dataset = dataset.dataset
    return length_of(dataset), contents_of(indices).digest
