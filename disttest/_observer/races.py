"""Uses of a buffer between an asynchronous call and its completion."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from disttest._observer import accesses
from disttest._observer.buffers import Buffer, Buffers
from disttest._observer.callbacks import Attachment
from disttest._observer.handles import Handles, Issued
from disttest._observer.interceptors import Invocation, Proceed
from disttest._observer.memory import Region, tensors_in
from disttest._observer.tensor_uses import TensorUses
from disttest._platform import frames
from disttest._protocol import events
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_MOST_SIGNALLED = 64
_FUNCTIONAL_WAITS = ("wait_tensor", "wait_tensors")
_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "_to_copy": "to"}


class Races:
    """The interceptor that notes buffers in flight, and reports each use of one."""

    def __init__(self, rank: int, send: Callable[[object], None], handles: Handles) -> None:
        self.uses = TensorUses(lambda: bool(self._buffers), self._check_operator, self._check_read)
        self.rank = rank
        self._send = send
        self._callbacks = handles.callbacks
        self._buffers = Buffers()
        self._signalled: dict[int, tuple[Issued, Attachment]] = {}
        """By position, the calls whose callback has run, and may have told other code so."""
        self._reported: set[object] = set()
        self._is_in_use = False
        handles.on_complete = self.complete
        handles.wrap_callback = self._wrap_callback

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        known = invocation.known
        if not (known.is_open_to_races or self._is_in_use):
            return proceed(invocation)
        call = known.call
        is_relevant = known.is_open_to_races or self._buffers
        used = list(accesses.of_collective(call, invocation.args, self.rank)) if is_relevant else []
        for tensor, writes in used:
            self._check_call(call, tensor, writes)
        if invocation.is_direct:  # gloo would run the call in this thread's modes.
            with self.uses.switched(False):
                result = proceed(invocation)
        else:
            result = proceed(invocation)
        if known.is_open_to_races and used and invocation.position is not None:
            self._is_in_use = True
            for tensor, writes in used:
                self._buffers.add(invocation.position, call, tensor, writes)
            self.uses.start()
        elif call.blocking and call.rules.on_stream and invocation.position is not None:
            self.complete(invocation.position, call)  # It has no handle.
        return result

    def complete(self, position: int, call: Call) -> None:
        """The program now knows that the call is over."""
        if self._is_in_use:
            self._buffers.forget(position)
            self._signalled.pop(position, None)
            if call.family == Family.BARRIER or call.rules.is_ordered or not call.rules.is_known:
                self._buffers.forget_all(lambda earlier: _ends_after(call, earlier), position)
            self.uses.pause()

    def complete_streams(self) -> None:
        """The program has waited for all the work on its GPU."""
        self._buffers.forget_all(lambda call: call.rules.on_stream)
        self.uses.pause()

    def end_test(self) -> None:
        if self._is_in_use:
            self._buffers, self._signalled, self._reported = Buffers(), {}, set()
            self._is_in_use = False
            self.uses.end_test()

    def _wrap_callback(self, calls: Sequence[Issued], callback: Any) -> Any:
        if not (self._is_in_use and self._buffers):
            return callback
        attachment = Attachment(callback)

        def run(done: object) -> Any:
            for issued in calls if attachment.may_signal else ():
                self._signalled[issued.position] = (issued, attachment)
            # A program that never looks at the buffers again must not pile these up.
            for issued, _ in list(self._signalled.values())[:-_MOST_SIGNALLED]:
                self.complete(issued.position, issued.call)
            with self.uses.switched(True):
                return callback(done)

        return run

    def _check_call(self, call: Call, tensor: torch.Tensor, writes: bool) -> None:
        for buffer in self._buffers.touched_by(tensor, inputs_too=writes):
            if not _follows(call, buffer.call):
                if self._report(buffer, writes, call.operation):
                    return
            elif writes and not call.blocking and buffer.region == Region.of(tensor):
                self._buffers.discard(buffer)  # This call's own buffer will outlast it.

    def _check_read(self, tensor: torch.Tensor, by: str) -> None:
        for each in tensors_in(tensor):
            any(self._report(buffer, False, by) for buffer in self._buffers.touched_by(each, False))

    def _check_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        buffers = self._buffers
        if not (buffers.may_touch(args) or (kwargs and buffers.may_touch(kwargs.values()))):
            return
        name = accesses.name_of(operator)
        for use in accesses.uses_of(operator):
            argument = args[use.position] if use.position < len(args) else kwargs.get(use.name)
            for tensor in tensors_in(argument):
                for buffer in buffers.touched_by(tensor, inputs_too=use.writes):
                    if name in _FUNCTIONAL_WAITS:  # They end a registered call too.
                        buffers.forget(buffer.position)
                    elif use.reaches(
                        buffer.region, tensor, operator, args, kwargs
                    ) and self._report(buffer, use.writes, _FAMILIAR_NAMES.get(name, name)):
                        break

    def _report(self, buffer: Buffer, writes: bool, by: str) -> bool:
        """Returns whether the use is a race."""
        if self._is_known_to_be_over(buffer):
            return False
        key = (id(buffer.call), *frames.chain_key(sys._getframe()))
        if key not in self._reported:
            self._reported.add(key)
            chain = frames.chain(frames.places_of(sys._getframe()))
            site = frames.site_in(chain)
            self._send(events.Raced(site, chain, by, writes, buffer.call, buffer.is_output))
        return True

    def _is_known_to_be_over(self, buffer: Buffer) -> bool:
        """Whether this thread is in a callback that shows as much, or may have heard from one."""
        if any(_shows_end_of(issued, buffer) for issued in self._callbacks.running):
            return True
        for issued, attachment in list(self._signalled.values()):
            if _shows_end_of(issued, buffer) and attachment.may_have_been_heard():
                self.complete(issued.position, issued.call)
                return True
        return False


def _shows_end_of(issued: Issued, buffer: Buffer) -> bool:
    is_later = issued.position > buffer.position and _ends_after(issued.call, buffer.call)
    return issued.position == buffer.position or is_later


def _follows(call: Call, earlier: Call) -> bool:
    """Whether it starts only when the earlier one is over, as on one of NCCL's communicators."""
    if not call.rules.is_known:  # It may keep that order, as NCCL does.
        return call.group is not None and call.group == earlier.group
    is_queued = call.rules.on_stream or not (call.point_to_point or earlier.point_to_point)
    return call.rules.is_ordered and is_queued and call.communicator == earlier.communicator


def _ends_after(call: Call, earlier: Call) -> bool:
    is_barred = call.family == Family.BARRIER and not earlier.point_to_point
    return (is_barred and earlier.group == call.group) or _follows(call, earlier)
