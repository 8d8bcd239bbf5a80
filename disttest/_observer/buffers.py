"""The table of the buffers that belong to calls in flight."""

from __future__ import annotations

import bisect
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


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """One tensor of a call that is in flight."""

    position: int
    """The call's place in the journal."""
    call: Call
    region: Region
    is_output: bool
    address: int
    storage: weakref.ref[Any]

    @property
    def has_moved(self) -> bool:
        """Whether its storage has been freed or resized, and so left its address to another."""
        storage = self.storage()
        return storage is None or storage.data_ptr() != self.address


@dataclasses.dataclass(slots=True)
class _Sorted:
    """The inputs, or the outputs, that lie in one storage, by their first byte."""

    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    longest: int = 0

    def near(self, region: Region) -> list[Buffer]:
        first = bisect.bisect_left(self.buffers, (region.start - self.longest, 0), key=_order)
        return self.buffers[first : bisect.bisect_left(self.buffers, (region.end, 0), key=_order)]


class Buffers:
    """The buffers in flight, by storage and by their call's place in the journal."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._storages: dict[tuple[int, bool], _Sorted] = {}
        self._calls: dict[int, list[Buffer]] = {}
        self._freed: list[int] = []
        """Left here by the garbage collector, which may run in the middle of any change."""

    def __bool__(self) -> bool:
        while self._freed:
            self.forget(self._freed.pop())
        return bool(self._calls)

    def add(self, position: int, call: Call, tensor: torch.Tensor, is_output: bool) -> None:
        if not (address := _address_of(tensor)):
            return
        storage = weakref.ref(tensor.untyped_storage(), lambda _: self._freed.append(position))
        buffer = Buffer(position, call, Region.of(tensor), is_output, address, storage)
        with self._lock:
            self._calls.setdefault(position, []).append(buffer)
            own = self._storages.setdefault((address, is_output), _Sorted())
            own.longest = max(own.longest, buffer.region.end - buffer.region.start)
            bisect.insort(own.buffers, buffer, key=_order)

    def forget(self, position: int) -> None:
        with self._lock:
            for buffer in self._calls.pop(position, ()):
                self.discard(buffer)

    def discard(self, buffer: Buffer) -> None:
        with self._lock:
            own = self._storages.get(key := (buffer.address, buffer.is_output), _Sorted())
            at = bisect.bisect_left(own.buffers, _order(buffer), key=_order)
            if at < len(own.buffers) and _order(own.buffers[at]) == _order(buffer):
                del own.buffers[at]
            if not own.buffers:
                self._storages.pop(key, None)

    def forget_all(self, is_over: Callable[[Call], bool], before: float = float("inf")) -> None:
        with self._lock:
            for position in list(itertools.takewhile(lambda at: at < before, list(self._calls))):
                if (buffers := self._calls.get(position)) and is_over(buffers[0].call):
                    self.forget(position)

    def may_touch(self, arguments: Iterable[Any]) -> bool:
        """A quick first look, since it is taken at every operator."""
        if not (storages := self._storages):
            return False
        for each in arguments:
            if type(each) in PLAIN_TENSORS:
                address = _address_of(each)
                if (address, True) in storages or (address, False) in storages:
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
            if (own := self._storages.get((address, is_output))) is not None:
                for buffer in reversed(own.near(region := Region.of(tensor))):
                    if buffer.region.overlaps(region) and not buffer.has_moved:
                        yield buffer


def _order(buffer: Buffer) -> tuple[int, int]:
    return buffer.region.start, buffer.position


def _address_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It only stands for a tensor, as under vmap.
        return 0
