"""Describes each distinct call once, so that the journal needs only a number for it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import get_process_group_ranks  # By name, or a test's mock would get it.

from disttest._config import backend_names
from disttest._observer.operators import Reader
from disttest._platform import frames, torch_private
from disttest._platform.ownership import Owner, owner_of
from disttest._protocol import events
from disttest._trace.calls import NCCL, Call, Group, ShardedModule
from disttest._trace.journal import DESCRIPTIONS_KEPT

_SIMULATED_BACKENDS = ("fake", "threaded")
_C10D_WRAPPERS = ("distributed_c10d.py", "c10d_logger.py")
_OUTSIDE_TORCH = (Owner.USER, Owner.LIBRARY)


class KnownCall(NamedTuple):
    """A call that the controller has been told of."""

    number: int
    call: Call
    tracks_work: bool
    must_be_waited: bool
    """Code outside torch made this asynchronous call, and so holds its handle."""
    is_open_to_races: bool
    """That code runs on while the backend has the buffers."""
    stray_peer: int | None = None
    """The peer of a send or receive, if the group has no such rank."""
    codes: tuple[CodeType, ...] = ()
    """Kept alive, since the key under which this is found holds their ids."""


@dataclasses.dataclass
class _GroupState:
    """What is known of one process group."""

    known: dict[Hashable, KnownCall] = dataclasses.field(default_factory=dict)
    destroyed: bool = False


class CallTable:
    """The calls that this rank has described."""

    def __init__(self, send: Callable[[object], None], rank: int, size: int) -> None:
        self.subject_of: Callable[[FrameType | None], ShardedModule | None] | None = None
        self.open_batches: dict[int, dist.ProcessGroup] = {}
        """By thread, the group whose calls are being coalesced."""
        self.on_nccl_call: Callable[[], None] = lambda: None
        self._send = send
        self._place = (rank, size)
        self._main_thread = threading.get_ident()
        self._groups = weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupState]()
        self._numbers: dict[Call, int] = {}
        self._next_number = itertools.count()
        self._lock = threading.RLock()

    def recognise(
        self,
        reader: Reader,
        group: dist.ProcessGroup,
        args: tuple[Any, ...],
        caller: FrameType | None,
    ) -> KnownCall | None:
        """None while torch.compile traces, when nothing is sent."""
        tensor = reader.first_tensor(args)
        if tensor.is_meta:
            return None
        stream = torch_private.current_stream(tensor) if tensor.is_cuda else None
        state = self._groups.get(group) or self._groups.setdefault(group, _GroupState())
        subject = self.subject_of(caller) if self.subject_of else None
        thread = threading.get_ident()
        batched = bool(self.open_batches) and self.open_batches.get(thread) is group
        driver = None if thread == self._main_thread else self._driver_of(caller)
        key = (
            subject,
            batched,
            reader.key(args),
            stream,
            thread == self._main_thread,
            sys.exception() and _exception_in_flight(),
            driver and tuple(frames.chain_key(driver)),
            *frames.chain_key(caller),
        )
        known = state.known.get(key)
        if known is None:
            call = reader.describe(args, self.identify(group, tensor.device.type))
            call = dataclasses.replace(
                call,
                stream=stream,
                group_destroyed=state.destroyed,
                layouts=reader.read_layouts(call, args, group.rank(), group.size()),
                batched=batched,
                subject=subject,
            )
            peer = reader.peer_in_group(args) if call.point_to_point else None
            known = state.known[key] = self.enter(call, caller, driver)._replace(
                stray_peer=None if peer is None or 0 <= peer < group.size() else peer,
                codes=tuple(
                    each.f_code for top in (caller, driver) for each in frames.outward(top)
                ),
            )
        return known

    def identify(self, group: dist.ProcessGroup, device_type: str) -> Group | None:
        """None for a group whose calls cannot be matched with those of other ranks."""
        if not self.is_launchers_world():
            return None
        backend = torch_private.group_backend(group, device_type)
        if backend is None or backend in _SIMULATED_BACKENDS:
            return None
        members = tuple(get_process_group_ranks(group))
        backend = NCCL if backend in backend_names.NCCL_NAMES else backend
        return Group(group.group_name, members, backend, group is dist.group.WORLD)

    def is_launchers_world(self, coming: dist.ProcessGroup | None = None) -> bool:
        """Whether the default group, or the coming one, numbers ranks as the controller does."""
        world = coming or dist.group.WORLD
        return world is not None and (world.rank(), world.size()) == self._place

    def enter(
        self, call: Call, caller: FrameType | None, driver: FrameType | None = None
    ) -> KnownCall:
        """Adds where the call was made, and tells the controller if it is new."""
        places = list(frames.places_of(caller))
        path = places[0].path if places else ""
        by_c10d = path == torch_private.C10D_FILE
        from_python = by_c10d or (bool(path) and owner_of(path) in _OUTSIDE_TORCH)
        is_functional = torch_private.is_functional_call(path)
        whole_stack = [*places, *frames.places_of(driver)]
        call = dataclasses.replace(
            call,
            site=frames.user_site(whole_stack),
            chain=frames.chain(whole_stack),
            waited_unseen=not from_python and not is_functional,
            is_functional=is_functional,
            in_background=threading.get_ident() != self._main_thread,
            handling=_exception_in_flight(),
        )
        outer = next((each.path for each in places if not each.path.endswith(_C10D_WRAPPERS)), "<")
        is_users = by_c10d and owner_of(outer) in _OUTSIDE_TORCH
        waits_at_once = call.blocking or any(
            each.path == path and each.function in ("send", "recv") for each in places[:4]
        )
        if call.on_stream:
            self.on_nccl_call()
        return KnownCall(
            self._number_of(call),
            call,
            tracks_work=from_python and not (call.on_stream and call.blocking),
            must_be_waited=is_users and not call.on_stream,
            is_open_to_races=is_users and not (waits_at_once or call.group is None),
        )

    def note_destroyed(self, group: dist.ProcessGroup) -> None:
        self._groups[group] = _GroupState(destroyed=True)

    def _driver_of(self, caller: FrameType | None) -> FrameType | None:
        """The frame that waits for this thread, if C++ started it, as autograd does for a GPU."""
        if any(each.f_code.co_filename == threading.__file__ for each in frames.outward(caller)):
            return None
        stacks = sys._current_frames()
        main = stacks[self._main_thread]
        in_backward = (each for each in (main, *stacks.values()) if torch_private.is_backward(each))
        return next(in_backward, main if caller is None else None)

    def _number_of(self, call: Call) -> int:
        with self._lock:
            if call not in self._numbers:
                # Half, since another thread may be about to use a number that it has looked up.
                if len(self._numbers) >= DESCRIPTIONS_KEPT // 2 - 1:
                    self._numbers.clear()
                    for state in list(self._groups.values()):
                        state.known.clear()
                self._numbers[call] = number = next(self._next_number)
                self._send(events.Described(number, call))
            return self._numbers[call]


def _exception_in_flight() -> str | None:
    if (error := sys.exception()) is None:
        return None
    site = frames.site_of_exception(error)
    summary = f"{type(error).__name__}: {str(error).partition(os.linesep)[0][:200]}"
    return f"{summary} (raised at {site})" if site else summary
