"""Follows the weights and the buffers that a training leaves behind."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.nn import Module

from disttest._platform import tensors
from disttest._record.entries import Buffer, LastValues
from disttest._record.names import Names
from disttest._record.pieces import piece_of
from disttest._torch import training
from disttest._torch.training import saved_buffers


class LastValueReader:
    """Holds the tensors of the latest step, until its optimizer is freed or the test ends."""

    def __init__(self, names: Names) -> None:
        self.values = LastValues({}, {})
        self._names = names
        self._first_checksums: dict[str, dict[str, int]] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._modules: dict[str, Module] = {}
        self._step = self._optimizer_id = -1

    def before_call(self, module: Module) -> None:
        buffers = list(_buffers_of(module))
        if buffers and (path := self._names.path(module)) not in self._first_checksums:
            with training.unobserved():
                self._first_checksums[path] = {
                    name: int(tensors.checksum(tensors.plain_parts(each))) for name, each in buffers
                }

    def stepped(
        self,
        number: int,
        optimizer: object,
        weights: Mapping[str, torch.Tensor],
        modules: Iterable[Module],
    ) -> None:
        if number != self._step:
            self._weights, self._modules = {}, {}
        self._step, self._optimizer_id = number, id(optimizer)
        self._weights |= weights
        self._modules |= {
            self._names.path(each): each for each in modules if any(_buffers_of(each))
        }

    def freed(self, holder: object) -> None:
        if id(holder) == self._optimizer_id:
            self.read()

    def read(self) -> None:
        if self._optimizer_id < 0:
            return
        weights = {name: piece for name, each in self._weights.items() if (piece := piece_of(each))}
        buffers = {
            path + name: Buffer(self._first_checksums[path][name], piece)
            for path, module in self._modules.items()
            for name, each in _buffers_of(module)
            if name in self._first_checksums.get(path, ()) and (piece := piece_of(each))
        }
        self.values = LastValues(weights, buffers)
        self._weights, self._modules, self._optimizer_id = {}, {}, -1


def _buffers_of(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Integers count a rank's own batches or samples."""
    for name, each in saved_buffers(module):
        if each.is_floating_point() and not tensors.is_dtensor(each):
            yield name, each
