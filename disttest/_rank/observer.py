"""Writes each collective to the journal before it is issued.

It sits in torch's dispatcher, below the public functions: there it also sees what C++ issues, is
immune to `from torch.distributed import all_reduce`, and is invisible to torch.compile.
"""

from __future__ import annotations

import dataclasses
import datetime
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import get_process_group_ranks  # By name, or a test's mock would get it.

from disttest._platform import frames, torch_private
from disttest._protocol import events
from disttest._protocol.calls import Call, Group
from disttest._protocol.journal import Entry, Journal
from disttest._rank import operators
from disttest.errors import RankOutOfBounds

__tracebackhide__ = True

_SIMULATED_BACKENDS = ("fake", "threaded")
_C10D_WRAPPERS = ("distributed_c10d.py", "c10d_logger.py")


class _Known(NamedTuple):
    number: int
    call: Call
    tracks_work: bool
    must_be_waited: bool
    """The user made this asynchronous call, and so holds its handle."""


class Wait(NamedTuple):
    position: int
    timeout: float | None
    inside_call: bool


@dataclasses.dataclass
class _GroupState:
    known: dict[Hashable, _Known] = dataclasses.field(default_factory=dict)
    destroyed: bool = False


class Observer:
    def __init__(
        self, journal: Journal, send: Callable[[object], None], rank: int, size: int
    ) -> None:
        self.before_issue: Callable[[], None] | None = None
        self.checks_peers = True
        self.saw_error = False
        self._journal = journal
        self._send = send
        self._place = (rank, size)
        self._active = True
        self._groups = weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupState]()
        self._numbers: dict[Call, int] = {}
        self._describing = threading.Lock()
        # The handle that Python is about to be given is this very object, if it is kept alive.
        self._newest: dict[int, tuple[object, int, _Known]] = {}
        self._handles = weakref.WeakKeyDictionary[object, tuple[int, _Known]]()
        self._unwaited: set[int] = set()
        self._kernel_code: CodeType | None = None
        self._wait_code: CodeType | None = None

    def install(self) -> None:
        for reader in operators.readers():
            torch_private.interpose(reader.operator, self._kernel(reader))
        torch_private.wrap_method("Work", "wait", self._watch_wait)
        torch_private.wrap_method("Future", "wait", self._watch_wait)
        torch_private.wrap_method("Work", "get_future", self._watch_future)
        torch_private.wrap_method("ProcessGroup", "shutdown", self._watch_shutdown)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_active", False))

    def end_step(self) -> tuple[int, ...]:
        """Returns the positions of the user's asynchronous calls that nothing waited for."""
        unwaited = tuple(sorted(self._unwaited))
        self._unwaited.clear()
        self._newest.clear()
        self.saw_error = False
        return unwaited

    def wait_at(self, frame: FrameType) -> Wait | None:
        """Reads another thread's innermost frame, so that a wait itself records nothing."""
        if frame.f_code is not self._wait_code and frame.f_code is not self._kernel_code:
            return None
        names = frame.f_locals
        if (position := names.get("position")) is None:
            return None
        if frame.f_code is self._kernel_code:
            return Wait(position, None, inside_call=True)
        limit = next(iter((*names["args"], *names["kwargs"].values())), None)
        if isinstance(limit, datetime.timedelta):
            limit = limit.total_seconds()
        return Wait(position, limit or None, inside_call=False)

    def _kernel(self, reader: operators.Reader) -> Callable[..., Any]:
        redispatch, keys_below = reader.operator.redispatch, reader.operator.keys_below

        def kernel(keys: Any, *args: Any) -> Any:
            known = self._recognise(reader, args) if self._active else None
            if known is None:
                return redispatch(keys & keys_below, *args)
            if self.before_issue is not None:
                self.before_issue()
            position = self._journal.append(Entry.ISSUED, known.number)
            try:
                result = redispatch(keys & keys_below, *args)
            except Exception:
                self.saw_error = True
                self._journal.append(Entry.REFUSED, position)
                raise
            if known.tracks_work and result is not None:
                work = reader.operator.unbox_work(result[-1] if type(result) is tuple else result)
                self._track(work, position, known)
            return result

        self._kernel_code = kernel.__code__
        return kernel

    def _track(self, work: object, position: int, known: _Known) -> None:
        if work is None:
            return
        self._newest[threading.get_ident()] = (work, position, known)
        if not known.call.blocking:
            self._handles[work] = (position, known)
            if known.must_be_waited:
                self._unwaited.add(position)

    def _recognise(self, reader: operators.Reader, args: tuple[Any, ...]) -> _Known | None:
        try:
            tensor = reader.first_tensor(args)
            if tensor.is_meta:  # Tracing: nothing is sent.
                return None
            stream = torch_private.current_stream(tensor) if tensor.is_cuda else None
            group = reader.operator.unbox_group(args[reader.group_index])
            state = self._groups.get(group) or self._groups.setdefault(group, _GroupState())
            caller = place = sys._getframe(1).f_back
            while place is not None and not frames.is_user(place.f_code.co_filename):
                place = place.f_back
            handling = sys.exception()
            key = (
                reader.key(args),
                stream,
                place and (place.f_code.co_filename, place.f_lineno),
                caller and caller.f_code.co_filename,
                None if handling is None else _describe_exception(handling),
            )
            known = state.known.get(key)
            if known is None:
                call = reader.describe(args, self._identify(group, tensor))
                call = dataclasses.replace(
                    call, stream=stream, group_destroyed=state.destroyed, handling=key[-1]
                )
                known = state.known[key] = self._announce(call, caller)
        except Exception:
            self.saw_error = True  # The journal has a gap now, so it must not be judged.
            return None
        if known.call.point_to_point:
            self._check_peer(reader.peer_in_group(args), group.size())
        return known

    def _check_peer(self, peer: int | None, size: int) -> None:
        # torch does not, and then waits for a rank that will never exist.
        if self.checks_peers and peer is not None and not 0 <= peer < size:
            raise RankOutOfBounds(peer, size)

    def _identify(self, group: dist.ProcessGroup, tensor: Any) -> Group | None:
        world = dist.group.WORLD
        if world is None or (world.rank(), world.size()) != self._place:
            return None
        backend = torch_private.group_backend(group, tensor.device.type)
        if backend is None or backend in _SIMULATED_BACKENDS:
            return None
        members = tuple(get_process_group_ranks(group))
        return Group(group.group_name, members, backend, group is world)

    def _announce(self, call: Call, caller: FrameType | None) -> _Known:
        path = caller.f_code.co_filename if caller else None
        by_c10d = path == torch_private.C10D_FILE
        from_python = by_c10d or (path is not None and frames.is_user(path))
        unseen = not from_python and not torch_private.is_functional_call(path or "")
        call = dataclasses.replace(call, site=frames.site_of(caller), waited_unseen=unseen)
        with self._describing:
            if (number := self._numbers.get(call)) is None:
                number = self._numbers[call] = len(self._numbers)
                self._send(events.Described(number, call))
        paths = (frame.f_code.co_filename for frame in frames.outward(caller))
        outer = next((path for path in paths if not path.endswith(_C10D_WRAPPERS)), "")
        return _Known(
            number,
            call,
            tracks_work=from_python and not (call.on_stream and call.blocking),
            must_be_waited=by_c10d and frames.is_user(outer) and not call.on_stream,
        )

    def _claim(self, handle: object) -> tuple[int, _Known] | None:
        newest = self._newest.get(threading.get_ident())
        if newest is not None and newest[0] is handle:
            del self._newest[threading.get_ident()]
            found: tuple[int, _Known] | None = newest[1:]
        else:
            found = self._handles.get(handle)
        if found is not None:
            self._unwaited.discard(found[0])
        return found

    def _watch_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        # pybind11 tells by this name that a subclass's `wait` leads back to the C++ one.
        def wait(handle: object, *args: Any, **kwargs: Any) -> Any:
            if self._active and (found := self._claim(handle)):
                position, known = found
                if known.call.on_stream:
                    self._journal.append(Entry.WAITED, position)
            try:
                return original(handle, *args, **kwargs)
            except Exception:
                self.saw_error = True
                raise

        self._wait_code = wait.__code__
        return wait

    def _watch_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_future(work: object) -> Any:
            future = original(work)
            if found := self._claim(work):
                self._handles[future] = found
            return future

        return get_future

    def _watch_shutdown(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def shutdown(group: dist.ProcessGroup) -> Any:
            self._groups[group] = _GroupState(destroyed=True)
            self._newest.clear()  # A handle keeps the group's connections open.
            return original(group)

        return shutdown


def _describe_exception(error: BaseException) -> str:
    site = frames.site_of_exception(error)
    summary = f"{type(error).__name__}: {str(error).partition(os.linesep)[0][:200]}"
    return f"{summary} (raised at {site})" if site else summary
