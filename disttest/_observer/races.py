"""Finds uses of a buffer between an asynchronous call and its completion."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from disttest._observer import accesses, tensor_uses
from disttest._observer.buffers import Buffer, Buffers
from disttest._observer.interceptors import Invocation, Proceed
from disttest._observer.memory import Region, tensors_in
from disttest._platform import frames, torch_training
from disttest._protocol import events
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "_to_copy": "to"}


class Races:
    """The interceptor that notes buffers in flight, and watches all operators while any is."""

    def __init__(self, rank: int, send: Callable[[object], None]) -> None:
        self._rank = rank
        self._send = send
        self._mode = tensor_uses.EveryOperator(self._check_operator)
        self._buffers = Buffers()
        self._reported: set[object] = set()
        self._callers: set[int] = set()
        """The threads that have made such a call in this test. Only they are watched."""
        self._has_step_hook = False

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        known = invocation.known
        if not (self._buffers or known.is_open_to_races):
            return proceed(invocation)
        call = known.call
        used = list(accesses.of_collective(call, invocation.args, self._rank))
        for tensor, writes in used:
            touched = self._buffers.touched_by(tensor, inputs_too=writes)
            if rival := next((each for each in touched if not _follows(call, each.call)), None):
                self._report(rival, writes, call.operation)
        result = proceed(invocation)
        if known.is_open_to_races and invocation.position is not None:
            if not self._callers:  # Once a test, since it empties Python's caches of methods.
                tensor_uses.watch_direct_readers(self._check_read)
            self._callers.add(threading.get_ident())
            for tensor, writes in used:
                self._buffers.add(invocation.position, call, tensor, writes)
        elif call.blocking and call.on_stream and invocation.position is not None:
            self.complete(invocation.position, call)  # It has no handle.
        self._adjust_watch()
        return result

    def complete(self, position: int, call: Call) -> None:
        """The program now knows that the call is over."""
        if not self._callers:
            return
        self._buffers.forget(position)
        if call.family == Family.BARRIER or call.has_nccl_rules:
            self._buffers.forget_all(lambda earlier: _ends_after(call, earlier), before=position)
        self._adjust_watch()

    def complete_streams(self) -> None:
        """The program has waited for all the work on its GPU."""
        if self._callers:
            self._buffers.forget_all(lambda call: call.on_stream)
            self._adjust_watch()

    def end_test(self) -> None:
        self._reported.clear()
        if self._callers:
            self._buffers = Buffers()
            self._adjust_watch()
            tensor_uses.restore_direct_readers()
            self._callers.clear()

    def _check_read(self, tensor: torch.Tensor, by: str) -> None:
        for each in tensors_in(tensor) if self._buffers else ():
            self._check(each, False, by)

    def _check_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        buffers = self._buffers
        if not (buffers.may_touch(args) or (kwargs and buffers.may_touch(kwargs.values()))):
            return
        name = operator.__name__.partition(".")[0]
        for use in accesses.uses_of(operator):
            argument = args[use.position] if use.position < len(args) else kwargs.get(use.name)
            for tensor in tensors_in(argument):
                if name == "wait_tensor":  # A functional wait ends a call that was registered too.
                    for buffer in list(buffers.touched_by(tensor, inputs_too=False)):
                        buffers.forget(buffer.position)
                else:
                    self._check(tensor, use.writes, _FAMILIAR_NAMES.get(name, name), use.is_partial)

    def _check(self, tensor: torch.Tensor, writes: bool, by: str, is_partial: bool = False) -> None:
        for buffer in self._buffers.touched_by(tensor, inputs_too=writes):
            if not is_partial or buffer.region.contains(Region.of(tensor)):
                self._report(buffer, writes, by)
                return

    def _report(self, buffer: Buffer, writes: bool, by: str) -> None:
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


def _follows(call: Call, earlier: Call) -> bool:
    """Whether it starts only when the earlier one is over, as on one of NCCL's communicators."""
    is_queued = call.on_stream or not (call.point_to_point or earlier.point_to_point)
    return call.has_nccl_rules and is_queued and call.communicator == earlier.communicator


def _ends_after(call: Call, earlier: Call) -> bool:
    is_barred = call.family == Family.BARRIER and not earlier.point_to_point
    return (is_barred and earlier.group == call.group) or _follows(call, earlier)
