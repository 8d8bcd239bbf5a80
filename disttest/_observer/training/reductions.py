"""Tells in which groups a program without DDP has all-reduced an optimizer's gradients."""

from __future__ import annotations

import collections
import itertools
import weakref
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from disttest._observer.training.listener import parameters_of

_MOST_CALLS = 4096
_Note = TypeVar("_Note")


class _Call(NamedTuple, Generic[_Note]):
    storage: weakref.ref[torch.UntypedStorage]
    elements: int
    is_flat: bool
    note: _Note


class Reductions(Generic[_Note]):
    """The all_reduce calls before a step, each with a note of the caller's."""

    def __init__(self) -> None:
        self._calls = collections.defaultdict[tuple[int, ...], list[_Call[_Note]]](list)

    def takes(self, members: tuple[int, ...], tensor: torch.Tensor) -> bool:
        return _is_plain(tensor) and len(self._calls[members]) < _MOST_CALLS

    def add(self, members: tuple[int, ...], tensor: torch.Tensor, note: _Note) -> None:
        storage, is_flat = weakref.ref(tensor.untyped_storage()), tensor.dim() == 1
        self._calls[members].append(_Call(storage, tensor.numel(), is_flat, note))

    def of(self, optimizer: Optimizer, any_shape: bool = False) -> dict[tuple[int, ...], _Note]:
        """The groups that reduced all its gradients, in place or in buckets, with a first note.

        With `any_shape`, one tensor of their size counts too, though it may be an activation.
        """
        gradients = gradients_of(optimizer) if self._calls else []
        if not (gradients and all(map(_is_plain, gradients))):
            return {}
        storages = {id(each.untyped_storage()) for each in gradients}
        elements = sum(each.numel() for each in gradients)
        found = {}
        for members, calls in list(self._calls.items()):  # Another thread may add to it.
            if storages <= {id(each.storage()) for each in calls}:
                found[members] = next(each.note for each in calls if id(each.storage()) in storages)
            elif any_shape and (whole := [each for each in calls if each.elements == elements]):
                found[members] = whole[0].note
            elif first := _first_bucket(calls, elements):
                found[members] = first.note
        return found


def gradients_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each.grad for each in parameters_of(optimizer) if each.grad is not None]


def _first_bucket(calls: list[_Call[_Note]], elements: int) -> _Call[_Note] | None:
    """That of consecutive flat tensors which have exactly so many elements together."""
    buckets = [each for each in calls if each.is_flat and each.elements > 1]
    offsets = list(itertools.accumulate((each.elements for each in buckets), initial=0))
    ends = set(offsets)
    return next(
        (each for each, at in zip(buckets, offsets, strict=False) if at + elements in ends), None
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided
