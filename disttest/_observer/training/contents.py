"""What is in a batch, or in the inputs of a model: nested containers of tensors and text."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import pathlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from disttest._platform import tensors
from disttest._torch import training

_DEEPEST = 6
_MOST_ELEMENTS = 1 << 16
_ELEMENTS_PER_VALUE = 64


class Contents(NamedTuple):
    """A summary that ranks can compare."""

    digest: bytes
    sizes: dict[bytes, int]
    """Of each tensor, by its digest. A vector of integers is left out: it may be indices."""

    @property
    def largest(self) -> tuple[bytes, int]:
        return max(self.sizes.items(), key=lambda each: each[1], default=(b"", -1))


@training.unobserved()
def contents_of(value: object, most_elements: int = _MOST_ELEMENTS) -> Contents:
    """Of a large tensor it reads evenly spaced elements, and of a long list the first values."""
    whole, sizes = hashlib.sha1(usedforsecurity=False), {}
    for each in _first_values(value, most_elements):
        if isinstance(each, torch.Tensor):
            flat, is_data = each.reshape(-1), each.dim() > 1 or each.is_floating_point()
            each = _digest(flat, most_elements)
            if is_data:
                sizes[each] = len(flat)
        whole.update(each)
    return Contents(whole.digest(), sizes)


@training.unobserved()
def ends_of(value: object, size: int) -> list[bytes]:
    """The digests of the first and the last `size` elements of each tensor that has more."""
    flats = (each.reshape(-1) for each in _first_values(value) if isinstance(each, torch.Tensor))
    ends = ((each[:size], each[-size:]) for each in flats if 0 < size < len(each))
    return [_digest(each) for pair in ends for each in pair]


def attributes_of(value: object) -> dict[str, Any]:
    """It does not ask a `__getattr__`, which may raise anything."""
    held = vars(value) if type(value).__dictoffset__ else {}
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    held = {**held, name: slot.__get__(value)}
    return held


def _digest(flat: torch.Tensor, most_elements: int = _MOST_ELEMENTS) -> bytes:
    return tensors.digest(flat[:: len(flat) // most_elements | 1])


def _first_values(
    value: object, most_elements: int = _MOST_ELEMENTS
) -> Iterator[torch.Tensor | bytes]:
    return itertools.islice(_values_in(value, _DEEPEST), most_elements // _ELEMENTS_PER_VALUE)


def _values_in(value: Any, depth: int) -> Iterator[torch.Tensor | bytes]:
    if isinstance(value, torch.Tensor):
        yield from tensors.plain_parts(value)
    elif isinstance(value, str | bytes | int | float | pathlib.PurePath):
        yield ascii(value).encode()
    elif type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        yield value.tobytes()
    elif depth and not _is_code(value):
        held = value if isinstance(value, Mapping | list | tuple) else attributes_of(value)
        for each in held.values() if isinstance(held, Mapping) else held:
            yield from _values_in(each, depth - 1)


def _is_code(value: object) -> bool:
    """A container may be callable too, as PyTorch Geometric's batches are."""
    is_container = hasattr(type(value), "__getitem__")
    return callable(value) and (not is_container or isinstance(value, type | torch.nn.Module))
