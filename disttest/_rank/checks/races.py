"""Finds uses of a buffer between an asynchronous call and its completion."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from disttest._platform import frames, torch_private, torch_training
from disttest._protocol import events
from disttest._protocol.calls import Call, Family
from disttest._rank.checks import accesses
from disttest._rank.checks.memory import PLAIN_TENSORS, Region, tensors_in
from disttest._rank.watch.interceptors import Invocation, Proceed

__tracebackhide__ = True

# These read a tensor's memory without any operator.
_DIRECT_READERS = ("tolist", "numpy", "__repr__", "__reduce_ex__")
_NO_TENSORS = frozenset({int, float, bool, type(None), torch.dtype, torch.device, torch.layout})
_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "_to_copy": "to"}
# A use is compared with only so many of the newest calls on its storage, to keep the cost linear.
_MOST_CALLS_COMPARED = 256

_Shelf = tuple[int, bool]
"""The address of a storage, and whether the buffers in it are outputs."""


@dataclasses.dataclass(frozen=True, slots=True)
class _Buffer:
    """One tensor of a call that is in flight."""

    call: Call
    region: Region
    is_output: bool
    storage: weakref.ref[Any]

    def is_still_at(self, address: int) -> bool:
        """A storage that has been freed or resized has left its address to another."""
        storage = self.storage()
        return storage is not None and storage.data_ptr() == address


class Races:
    """The interceptor that notes buffers in flight, and watches all operators while any is."""

    def __init__(self, rank: int, send: Callable[[object], None]) -> None:
        self._rank = rank
        self._send = send
        self._mode = _EveryOperator(self)
        self._lock = threading.RLock()
        # The inner key, and that of the next, is the call's place in the journal.
        self._buffers: dict[_Shelf, dict[int, list[_Buffer]]] = {}
        self._in_flight: dict[int, tuple[Call, set[_Shelf]]] = {}
        self._reported: set[object] = set()
        self._callers: set[int] = set()
        """The threads that have made such a call in this test. Only they are watched."""
        self._has_step_hook = False

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        known = invocation.known
        if not (self._buffers or known.is_open_to_races):
            return proceed(invocation)
        used = list(accesses.of_collective(known.call, invocation.args, self._rank))
        for tensor, writes in used:
            self.check(tensor, writes, known.call.operation)
        result = proceed(invocation)
        if known.is_open_to_races and invocation.position is not None:
            with self._lock:
                if not self._callers:  # Once a test, since it empties Python's caches of methods.
                    self._set_direct_readers(True)
                self._callers.add(threading.get_ident())
                for tensor, writes in used:
                    self._add(invocation.position, known.call, tensor, writes)
        self._adjust_watch()
        return result

    def complete(self, position: int, call: Call) -> None:
        """The program now knows that the call is over."""
        if not self._callers:
            return
        with self._lock:
            self._forget(position)
            if call.family == Family.BARRIER:  # It waits for the group's earlier collectives.
                for at, (other, _) in list(self._in_flight.items()):
                    if at < position and other.group == call.group and not other.point_to_point:
                        self._forget(at)
        self._adjust_watch()

    def end_test(self) -> None:
        with self._lock:
            self._buffers.clear()
            self._in_flight.clear()
        self._reported.clear()
        if self._callers:
            self._adjust_watch()
            self._set_direct_readers(False)
            self._callers.clear()

    def check(self, tensor: torch.Tensor, writes: bool, by: str, is_partial: bool = False) -> None:
        for _, buffer, region in self._touched(tensor, inputs_too=writes):
            if not is_partial or buffer.region.contains(region):
                self._report(buffer, writes, by)
                return

    def may_touch(self, arguments: Iterable[Any]) -> bool:
        """A quick first look, since it is taken at every operator."""
        for each in arguments:
            if type(each) in PLAIN_TENSORS:
                address = _address_of(each)
                if (address, True) in self._buffers or (address, False) in self._buffers:
                    return True
            elif type(each) is list:
                if each and type(each[0]) is not int and self.may_touch(each):
                    return True
            elif type(each) not in _NO_TENSORS:
                return True
        return False

    def check_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = operator.__name__.partition(".")[0]
        for use in accesses.uses_of(operator):
            argument = args[use.position] if use.position < len(args) else kwargs.get(use.name)
            for tensor in tensors_in(argument):
                if name == "wait_tensor":  # A functional wait ends a call that was registered too.
                    for position, _, _ in list(self._touched(tensor, inputs_too=False)):
                        self._forget(position)
                else:
                    self.check(tensor, use.writes, _FAMILIAR_NAMES.get(name, name), use.is_partial)

    def _touched(
        self, tensor: torch.Tensor, inputs_too: bool
    ) -> Iterator[tuple[int, _Buffer, Region]]:
        address = _address_of(tensor)
        for is_output in (True, False) if inputs_too else (True,):
            if (by_position := self._buffers.get((address, is_output))) is None:
                continue
            region = Region.of(tensor)
            with self._lock:
                newest = list(itertools.islice(reversed(by_position.items()), _MOST_CALLS_COMPARED))
            for position, buffers in newest:
                for buffer in buffers:
                    if buffer.region.overlaps(region) and buffer.is_still_at(address):
                        yield position, buffer, region

    def _add(self, position: int, call: Call, tensor: torch.Tensor, is_output: bool) -> None:
        if address := _address_of(tensor):
            storage = weakref.ref(tensor.untyped_storage())
            shelf = (address, is_output)
            buffer = _Buffer(call, Region.of(tensor), is_output, storage)
            for earlier, buffers in list(itertools.islice(self._buffers.get(shelf, {}).items(), 1)):
                if not buffers[0].is_still_at(address):
                    self._forget(earlier)
            self._buffers.setdefault(shelf, {}).setdefault(position, []).append(buffer)
            self._in_flight.setdefault(position, (call, set()))[1].add(shelf)

    def _forget(self, position: int) -> None:
        with self._lock:
            for shelf in self._in_flight.pop(position, (None, ()))[1]:
                # A future's finalizer can get here in the middle of any other change.
                self._buffers.get(shelf, {}).pop(position, None)
                if not self._buffers.get(shelf):
                    self._buffers.pop(shelf, None)

    def _report(self, buffer: _Buffer, writes: bool, by: str) -> None:
        key = (id(buffer.call), *frames.chain_key(sys._getframe()))
        if key not in self._reported:
            self._reported.add(key)
            places = list(frames.places_of(sys._getframe()))
            site, chain = frames.user_site(places), frames.chain(places)
            self._send(events.Raced(site, chain, by, writes, buffer.call, buffer.is_output))

    def _adjust_watch(self) -> None:
        """Operators cost more while they are watched, so that lasts no longer than it must."""
        is_wanted = bool(self._buffers)
        thread = threading.get_ident()
        if thread in self._callers and thread not in self._mode.threads_inside:
            torch_training.set_bottom_mode(self._mode, is_wanted)
        if is_wanted and not self._has_step_hook:
            # Autograd undoes a mode that a hook has set, so take it up again before the step.
            self._has_step_hook = True
            register_optimizer_step_pre_hook(self._before_step)

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._buffers:
            self._adjust_watch()

    def _set_direct_readers(self, is_wanted: bool) -> None:
        for name, (original, is_own) in _ORIGINAL_READERS.items():
            if is_wanted:
                setattr(torch.Tensor, name, self._checking(name, original))
            elif is_own:
                setattr(torch.Tensor, name, original)
            elif name in vars(torch.Tensor):
                delattr(torch.Tensor, name)

    def _checking(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._buffers:
                for each in tensors_in(tensor):
                    self.check(each, False, name.strip("_").replace("reduce_ex", "pickle"))
            return original(tensor, *args, **kwargs)

        read.__name__ = name
        return read


_ORIGINAL_READERS = {
    name: (getattr(torch.Tensor, name), name in vars(torch.Tensor)) for name in _DIRECT_READERS
}


class _EveryOperator(TorchDispatchMode):
    """The mode that shows each operator to the checks, and changes nothing."""

    supports_higher_order_operators = True

    def __init__(self, races: Races) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._races = races
        self.threads_inside: set[int] = set()
        """torch takes the mode off while it runs, and puts it back afterwards."""
        torch_private.hide_from_compiler(self.__torch_dispatch__.__code__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way to hide the mode would import all of dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "") != "c10d":
            if self._races.may_touch(args) or (kwargs and self._races.may_touch(kwargs.values())):
                self._races.check_operator(func, args, kwargs)
            return func(*args, **kwargs)
        self.threads_inside.add(threading.get_ident())
        try:
            return func(*args, **kwargs)
        finally:
            self.threads_inside.discard(threading.get_ident())


def past_the_mode(caller: FrameType | None) -> FrameType | None:
    """The frame that would have called a c10d operator, had the mode not come between."""
    mode = caller.f_back if caller else None
    return mode.f_back if mode and mode.f_code is _MODE_CODE else caller


def _address_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It only stands for a tensor, as under vmap.
        return 0


_MODE_CODE = _EveryOperator.__torch_dispatch__.__code__
