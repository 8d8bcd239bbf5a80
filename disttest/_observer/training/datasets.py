"""Reads a data set's first samples from its attributes.

It calls no `__getitem__` of the user's, which may draw random numbers or open files.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from disttest._observer.training.contents import attributes_of, contents_of
from disttest._torch import training

MOST_SAMPLES = 256
_MOST_ELEMENTS = 4096
_MOST_MEMBERS = 64
_DEEPEST = 4


@training.unobserved()
def samples_of(dataset: object, length: int) -> tuple[bytes, ...]:
    """A digest of what it stores for each: values, a path or an index. Empty if none is found."""
    rows = itertools.islice(_rows(dataset, length, _DEEPEST), MOST_SAMPLES)
    return tuple(contents_of(each, _MOST_ELEMENTS).digest[:8] for each in rows)


def length_of(value: object) -> int:
    try:
        return len(value) if isinstance(value, Sized) else 0
    except (TypeError, NotImplementedError):  # It asks a sampler that has no length.
        return 0


def _rows(dataset: object, length: int, depth: int) -> Iterator[object]:
    return zip(*_columns(dataset, length, depth), strict=False)


def _columns(value: Any, length: int, depth: int) -> Iterator[Iterable[object]]:
    """The sequences in it that have an item for each sample."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if kind in (list, tuple, range) and len(value) == length:
        if all(each is not None for each in value[:MOST_SAMPLES]):  # Or it may be a cache.
            yield value
    elif kind is torch.Tensor or (library == "numpy" and hasattr(kind, "tolist")):
        is_dense = library == "numpy" or (value.layout is torch.strided and not value.is_nested)
        if is_dense and value.shape[:1] == (length,):
            yield value[:MOST_SAMPLES]
    elif library == "pandas":
        if hasattr(value, "iloc") and len(value) == length:
            yield _records(value.iloc[:MOST_SAMPLES])
    elif (library, kind.__name__) == ("datasets", "Dataset"):
        if len(value) == length and value.column_names:  # This neither decodes nor transforms.
            yield _records(next(value.to_pandas(MOST_SAMPLES, batched=True)))
    elif issubclass(kind, Subset):
        yield from _columns(value.indices, length, 0)
    elif kind is ConcatDataset:
        if len(value) == length:
            yield _concatenated(value.datasets, depth)
    elif depth and not callable(value):
        held = value if kind in (dict, list, tuple) else attributes_of(value)
        if len(held) <= _MOST_MEMBERS:
            for each in list(held.values() if isinstance(held, dict) else held):
                yield from _columns(each, length, depth - 1)


def _records(table: Any) -> Any:
    return table.itertuples(index=False, name=None) if table.ndim > 1 else table


def _concatenated(parts: list[Any], depth: int) -> Iterator[object]:
    """Some of each part, so that a long one hides none after it."""
    for number, part in enumerate(parts):
        rows = itertools.islice(_rows(part, len(part), depth), MOST_SAMPLES // len(parts) or 1)
        yield from ((number, each) for each in rows)
