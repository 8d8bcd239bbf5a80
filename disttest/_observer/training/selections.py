"""Which samples a pass takes, where the program splits its data set by its own means."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from typing import Any

from torch.utils.data import Subset

from disttest._observer.training.contents import contents_of
from disttest._observer.training.datasets import MOST_SAMPLES, length_of, samples_of
from disttest._protocol.training import Taken
from disttest._torch import training
from disttest._trace.calls import Site

_MOST_INDICES = 1 << 14


class Selection:
    """The samples of one pass, by what the data set stores for them, or else by their indices."""

    @training.unobserved()
    def __init__(self, dataset: Any, planned: Iterable[object] | None) -> None:
        """`planned` has the pass's indices, if they are known before the sampler gives them."""
        self.is_drawn = planned is None
        self._indices: list[int] | None = []
        """None once they are too many, or turn out to be no integers."""
        self._subsets = []
        while type(dataset) is Subset:
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        self._length = length_of(dataset)
        if planned is not None:
            self.add(planned)
        is_all = self._indices is None or len(self._indices) >= self._length > MOST_SAMPLES
        self._stored = () if is_all else samples_of(dataset, self._length)

    def add(self, given: object) -> None:
        """It takes what a sampler or a batch sampler yields."""
        if self._indices is None or (indices := indices_in(given)) is None:
            self._indices = None
            return
        try:
            for subset in self._subsets:
                indices = [subset[each] for each in indices]
            self._indices += map(operator.index, indices)
        except (LookupError, TypeError):
            self._indices = None
        if len(self._indices or ()) > _MOST_INDICES:
            self._indices = None

    def report(self, site: Site | None, is_exhausted: bool) -> Taken:
        indices = self._indices if self._indices and (is_exhausted or not self.is_drawn) else []
        samples: Iterable[Hashable] = indices
        basis = contents_of([self._length, *self._stored]).digest
        if len(set(self._stored)) == self._length:
            samples, basis = map(dict(enumerate(self._stored)).get, indices), b""
        return Taken(site, basis, tuple(samples), max(0, self._length - len(indices)))


@training.unobserved()
def indices_in(given: Any) -> list[int] | None:
    """None for too many, and for keys of another kind, such as pairs of an index and a size."""
    if length_of(given) > _MOST_INDICES:
        return None
    try:
        given = given.tolist() if hasattr(given, "tolist") else given
        return list(map(operator.index, given if isinstance(given, list | range) else [given]))
    except TypeError:
        return None
