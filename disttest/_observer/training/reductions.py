"""Tells in which groups a program without DDP has all-reduced an optimizer's gradients."""

from __future__ import annotations

import collections
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from disttest._observer.training.listener import parameters_of

_MOST_CALLS = 4096
_Note = TypeVar("_Note")


class _Call(NamedTuple, Generic[_Note]):
    storage_id: int
    flat_length: int | None
    note: _Note


class Reductions(Generic[_Note]):
    """The all_reduce calls before a step, each with a note of the caller's."""

    def __init__(self) -> None:
        self._calls = collections.defaultdict[tuple[int, ...], list[_Call[_Note]]](list)

    def takes(self, members: tuple[int, ...], tensor: torch.Tensor) -> bool:
        return _is_plain(tensor) and len(self._calls[members]) < _MOST_CALLS

    def add(self, members: tuple[int, ...], tensor: torch.Tensor, note: _Note) -> None:
        length = len(tensor) if tensor.dim() == 1 else None
        self._calls[members].append(_Call(id(tensor.untyped_storage()), length, note))

    def of(self, optimizer: Optimizer) -> dict[tuple[int, ...], _Note]:
        """The groups that reduced all its gradients, one by one or flattened, with a first note."""
        gradients = gradients_of(optimizer) if self._calls else []
        if not (gradients and all(map(_is_plain, gradients))):
            return {}
        storages = {id(each.untyped_storage()) for each in gradients}
        elements = sum(each.numel() for each in gradients)
        found = {}
        for members, calls in self._calls.items():
            if storages <= {each.storage_id for each in calls}:
                found[members] = next(each.note for each in calls if each.storage_id in storages)
            elif flattened := [each.note for each in calls if each.flat_length == elements]:
                found[members] = flattened[0]
        return found


def gradients_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each.grad for each in parameters_of(optimizer) if each.grad is not None]


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided
