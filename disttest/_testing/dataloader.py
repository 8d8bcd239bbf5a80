"""A stand-in for a DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from disttest._decorators.arguments import require_count

_Batch = TypeVar("_Batch")


class DummyDataloader(Generic[_Batch]):
    """A loader of `length` fresh results of `data_gen_fn`. Each iteration starts over."""

    def __init__(self, data_gen_fn: Callable[[], _Batch], length: int = 10) -> None:
        if not callable(data_gen_fn):
            raise TypeError(f"data_gen_fn must be a function, not {data_gen_fn!r}")
        require_count("length", length, minimum=0)
        self.data_gen_fn = data_gen_fn
        self.length = length
        self._step = 0

    def __iter__(self) -> Iterator[_Batch]:
        self._step = 0
        return self

    def __next__(self) -> _Batch:
        if self._step >= self.length:
            raise StopIteration
        self._step += 1
        return self.data_gen_fn()

    def __len__(self) -> int:
        return self.length
