"""The description of each distinct call, made once so that the journal needs only its number."""

from __future__ import annotations

import dataclasses
import dis
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import get_process_group_ranks  # By name, or a test's mock would get it.

from disttest import _backends
from disttest._observer import devices
from disttest._observer.operators import Reader
from disttest._platform import frames
from disttest._platform.ownership import Owner, owner_of
from disttest._protocol import events
from disttest._protocol.events import BlindSpot, Observation
from disttest._torch import cuda, groups, nccl, source_files, training
from disttest._trace.calls import OLDER_NAMES, Call, Group, ShardedModule
from disttest._trace.journal import DESCRIPTIONS_KEPT

_OUTSIDE_TORCH = (Owner.USER, Owner.LIBRARY)
_OPERATIONS = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_METHODS = {name for name in dir(dist.ProcessGroup) if name.lstrip("_").startswith(_OPERATIONS)}
_OTHER_RANKS = (
    "the default group numbers its ranks otherwise than disttest does",
    "Take the rank and the size from RANK and WORLD_SIZE",
)
_FOREIGN_HANDLES = (
    "the group was reconfigured with a handle that no rank on this host has given out",
    "Run the test on one host, and get each handle from the group, not from its backend",
)
UNKNOWN_GROUP = (
    "torch.distributed has no record of this group's members",
    "Make the group with init_process_group or new_group",
)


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
    misplacement: devices.Misplacement | None = None
    blind_spot: BlindSpot | None = None
    """Why it cannot be matched with the calls of its peers."""
    codes: tuple[CodeType, ...] = ()
    """Kept alive, since the key under which this is found holds their ids."""


@dataclasses.dataclass
class _GroupState:
    """What is known of one process group."""

    known: dict[Hashable, KnownCall] = dataclasses.field(default_factory=dict)
    destroyed: bool = False
    members: tuple[int, ...] | None = None
    """Set once torch numbers them otherwise than the controller. Empty if they are not known."""
    generation: int | None = None


class CallTable:
    """The calls that this rank has described."""

    def __init__(self, send: Callable[[object], None], rank: int, size: int) -> None:
        self.module_of: Callable[[FrameType | None], ShardedModule | None] | None = None
        self.open_batches: dict[int, dist.ProcessGroup] = {}
        """By thread, the group whose calls are being coalesced."""
        self.on_nccl_call: Callable[[], None] = lambda: None
        self._send = send
        self.place = (rank, size)
        """This rank and the world size, as the controller knows them."""
        self._main_thread = threading.main_thread().ident or 0
        self._groups = weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupState]()
        self._numbers: dict[Call, int] = {}
        self._next_number = itertools.count()
        self._lock = threading.RLock()

    def start_over(self, rank: int, size: int) -> None:
        """For another job, whose controller has been told of no call."""
        self.place = (rank, size)
        self._numbers.clear()
        self._groups.clear()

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
        stream = cuda.current_stream(tensor) if tensor.is_cuda else None
        gpu = None if stream is None else tensor.get_device()
        state = self._groups.get(group) or self._groups.setdefault(group, _GroupState())
        module = self.module_of(caller) if self.module_of else None
        thread = threading.get_ident()
        batched = bool(self.open_batches) and self.open_batches.get(thread) is group
        driver = None if thread == self._main_thread else self._driver_of(caller)
        key = (
            module,
            batched,
            reader.key(args),
            stream,
            gpu,
            thread == self._main_thread,
            sys.exception() and _exception_in_flight(),
            driver and tuple(frames.chain_key(driver)),
            *frames.chain_key(caller),
        )
        known = state.known.get(key)
        if known is None:
            call = reader.describe(args, self.identify(group, tensor.device.type))
            call = dataclasses.replace(call, variant=nccl.variant_of(group, tensor.device.type))
            call = dataclasses.replace(
                call,
                stream=stream,
                group_destroyed=state.destroyed,
                layouts=reader.read_layouts(call, args, group.rank(), group.size()),
                batched=batched,
                module=module,
            )
            peer = reader.peer_in_group(args) if call.point_to_point else None
            known = self.enter(call, caller, driver)
            why = (
                None if call.group or state.destroyed else self.obstacle(group, tensor.device.type)
            )
            misplacement = devices.misplacement(group, tensor.device) if call.dtype else None
            if misplacement:
                self.on_nccl_call()
            known = state.known[key] = known._replace(
                misplacement=misplacement,
                stray_peer=None if peer is None or 0 <= peer < group.size() else peer,
                blind_spot=why and BlindSpot(Observation.CALLS, *why, known.call.site),
                codes=tuple(
                    each.f_code for top in (caller, driver) for each in frames.up_to_harness(top)
                ),
            )
        return known

    def identify(self, group: dist.ProcessGroup, device_type: str) -> Group | None:
        """None for a group whose calls cannot be matched with those of other ranks."""
        name = groups.backend_name(group, device_type)
        if name is None or not (backend := _backends.named(name)).has_peers:
            return None
        if not (members := self.members_of(group)):
            return None
        generation = self._groups[group].generation if group in self._groups else None
        is_default = group is dist.group.WORLD
        return Group(group.group_name, members, backend.name or name, is_default, generation)

    def members_of(self, group: dist.ProcessGroup) -> tuple[int, ...]:
        """Those of a live group, as the controller numbers them. Empty if that is not known."""
        if (state := self._groups.get(group)) and state.members is not None:
            return state.members
        return self.renumbered(get_process_group_ranks(group))

    def renumbered(self, ranks: Iterable[int]) -> tuple[int, ...]:
        """The controller's numbers for those ranks of the default group, or none."""
        world = dist.group.WORLD
        if world is not None and (state := self._groups.get(world)) and state.members is not None:
            return state.members and tuple(state.members[each] for each in ranks)
        return tuple(ranks) if self.is_launchers_world() else ()

    def set_members(
        self, group: dist.ProcessGroup, members: tuple[int, ...], generation: int | None = None
    ) -> None:
        self._groups[group] = _GroupState(members=members, generation=generation)

    def keep_members(self) -> None:
        """Fixes those of each live group, before the default group renumbers its ranks."""
        for group in groups.live():
            self._groups.setdefault(group, _GroupState()).members = self.members_of(group)

    def obstacle(self, group: dist.ProcessGroup, device_type: str) -> tuple[str, str] | None:
        """Why a group has not been identified, and the remedy. None if it has no peers."""
        name = groups.backend_name(group, device_type)
        if group.size() == 1 or not _backends.named(name or "").has_peers:
            return None
        if name and group in self._groups and self._groups[group].generation is not None:
            return _FOREIGN_HANDLES
        return _OTHER_RANKS if name else UNKNOWN_GROUP

    def is_launchers_world(self, coming: dist.ProcessGroup | None = None) -> bool:
        """Whether the default group, or the coming one, numbers ranks as the controller does."""
        world = coming or dist.group.WORLD
        return world is not None and (world.rank(), world.size()) == self.place

    def enter(
        self, call: Call, caller: FrameType | None, driver: FrameType | None = None
    ) -> KnownCall:
        """Adds where the call was made, and tells the controller if it is new."""
        places = frames.places_of_call(caller)
        path = places[0].path if places else ""
        by_c10d = path == source_files.C10D
        from_python = by_c10d or (bool(path) and owner_of(path) in _OUTSIDE_TORCH)
        is_functional = source_files.calls_operators(path)
        chain = frames.chain([*places, *frames.places_of_call(driver)])
        called = [each.function for each in places if each.path == source_files.C10D]
        is_renamed = called and OLDER_NAMES.get(called[-1]) == call.operation
        call = dataclasses.replace(
            call,
            operation=called[-1] if is_renamed else call.operation,
            site=frames.site_in(chain),
            chain=chain,
            waited_unseen=not from_python and not is_functional,
            is_functional=is_functional,
            in_background=threading.get_ident() != self._main_thread,
            in_backward=training.is_in_backward(),
            handling=_exception_in_flight(),
        )
        paths = (each.path for each in places if not source_files.is_public_function(each.path))
        gives_handle = by_c10d or (from_python and caller is not None and _calls_method(caller))
        is_users = gives_handle and owner_of(next(paths, "<")) in _OUTSIDE_TORCH
        waits_at_once = call.blocking or any(
            by_c10d and each.path == path and each.function in ("send", "recv")
            for each in places[:4]
        )
        if call.rules.on_stream:
            self.on_nccl_call()
        return KnownCall(
            self._number_of(call),
            call,
            tracks_work=from_python and not (call.rules.on_stream and call.blocking),
            must_be_waited=is_users and call.rules.is_known and not call.rules.on_stream,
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
        in_backward = (each for each in (main, *stacks.values()) if training.runs_backward(each))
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


def _calls_method(caller: FrameType) -> bool:
    """Whether the frame is calling a method of a group, and not other C++ that uses the group."""
    instructions = list(dis.get_instructions(caller.f_code))
    span = [each.positions for each in instructions if each.offset <= caller.f_lasti][-1]
    names = caller.f_globals | caller.f_locals
    for each in instructions:
        if isinstance(each.argval, str) and _is_within(each.positions, span):
            value = names.get(each.argval)  # The method, or its name, may be in a variable.
            held = value.__name__ if type(value) is MethodType else value
            if each.argval in _METHODS or (type(held) is str and held in _METHODS):
                return True
    return False


def _is_within(inner: Any, outer: Any) -> bool:
    if None in (*inner, *outer):
        return bool(inner.lineno == outer.lineno)
    starts_later = (inner.lineno, inner.col_offset) >= (outer.lineno, outer.col_offset)
    ends = [(each.end_lineno, each.end_col_offset) for each in (inner, outer)]
    return starts_later and ends[0] <= ends[1]


def _exception_in_flight() -> str | None:
    if (error := sys.exception()) is None:
        return None
    site = frames.site_of_exception(error)
    summary = f"{type(error).__name__}: {str(error).partition(os.linesep)[0][:200]}"
    return f"{summary} (raised at {site})" if site else summary
