"""The table of the buffers that belong to calls in flight."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from disttest._observer.memory import PLAIN_TENSORS, Region
from disttest._trace.calls import Call

_NO_TENSORS = frozenset({int, float, bool, type(None), torch.dtype, torch.device, torch.layout})
# A use is compared with only so many of the newest calls on its storage, to keep the cost linear.
_MOST_CALLS_COMPARED = 256

_Shelf = tuple[int, bool]
"""The address of a storage, and whether the buffers in it are outputs."""


@dataclasses.dataclass(frozen=True, slots=True)
class Buffer:
    """One tensor of a call that is in flight."""

    position: int
    """The call's place in the journal."""
    call: Call
    region: Region
    is_output: bool
    storage: weakref.ref[Any]

    def is_still_at(self, address: int) -> bool:
        """A storage that has been freed or resized has left its address to another."""
        storage = self.storage()
        return storage is not None and storage.data_ptr() == address


class Buffers:
    """The buffers in flight, by storage and by their call's place in the journal."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shelves: dict[_Shelf, dict[int, list[Buffer]]] = {}
        self._calls: dict[int, tuple[Call, set[_Shelf]]] = {}

    def __bool__(self) -> bool:
        return bool(self._shelves)

    def add(self, position: int, call: Call, tensor: torch.Tensor, is_output: bool) -> None:
        if not (address := _address_of(tensor)):
            return
        storage = weakref.ref(tensor.untyped_storage())
        buffer = Buffer(position, call, Region.of(tensor), is_output, storage)
        inherited = (address, is_output)
        with self._lock:
            for earlier, buffers in list(
                itertools.islice(self._shelves.get(inherited, {}).items(), 1)
            ):
                if not buffers[0].is_still_at(address):
                    self.forget(earlier)
            self._shelves.setdefault(inherited, {}).setdefault(position, []).append(buffer)
            self._calls.setdefault(position, (call, set()))[1].add(inherited)

    def forget(self, position: int) -> None:
        with self._lock:
            for inherited in self._calls.pop(position, (None, ()))[1]:
                # A future's finalizer can get here in the middle of any other change.
                self._shelves.get(inherited, {}).pop(position, None)
                if not self._shelves.get(inherited):
                    self._shelves.pop(inherited, None)

    def forget_all(self, is_over: Callable[[Call], bool], before: float = float("inf")) -> None:
        with self._lock:
            for position in list(itertools.takewhile(lambda at: at < before, list(self._calls))):
                if (entry := self._calls.get(position)) and is_over(entry[0]):
                    self.forget(position)

    def may_touch(self, arguments: Iterable[Any]) -> bool:
        """A quick first look, since it is taken at every operator."""
        for each in arguments:
            if type(each) in PLAIN_TENSORS:
                address = _address_of(each)
                if (address, True) in self._shelves or (address, False) in self._shelves:
                    return True
            elif type(each) is list:
                if each and type(each[0]) is not int and self.may_touch(each):
                    return True
            elif type(each) not in _NO_TENSORS:
                return True
        return False

    def touched_by(self, tensor: torch.Tensor, inputs_too: bool) -> Iterator[Buffer]:
        address = _address_of(tensor)
        for is_output in (True, False) if inputs_too else (True,):
            if (by_position := self._shelves.get((address, is_output))) is None:
                continue
            region = Region.of(tensor)
            with self._lock:
                newest = list(
                    itertools.islice(reversed(by_position.values()), _MOST_CALLS_COMPARED)
                )
            for buffer in itertools.chain.from_iterable(newest):
                if buffer.region.overlaps(region) and buffer.is_still_at(address):
                    yield buffer


def _address_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It only stands for a tensor, as under vmap.
        return 0
