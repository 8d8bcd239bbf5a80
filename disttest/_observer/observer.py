"""A rank's hooks in torch, which turn what the program does into journal entries and events.

They sit in torch's dispatcher, below the public functions. There they also see what C++ issues,
are immune to `from torch.distributed import all_reduce`, and are invisible to torch.compile.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from disttest._observer import devices, direct_calls, interceptors
from disttest._observer.batches import Batches
from disttest._observer.call_table import UNKNOWN_GROUP, CallTable
from disttest._observer.device_waits import DeviceWaits
from disttest._observer.files.checkpoints import Checkpoints
from disttest._observer.files.functions import Files
from disttest._observer.files.log import FileLog
from disttest._observer.fsdp_modules import FsdpModules
from disttest._observer.group_creation import GroupCreation
from disttest._observer.handles import Handles
from disttest._observer.interceptors import Interceptor, Invocation, Proceed
from disttest._observer.operators import Reader
from disttest._observer.races import Races
from disttest._observer.skew import Skew
from disttest._observer.stores import Stores
from disttest._observer.training.watchers import watch_training
from disttest._platform import frames
from disttest._protocol import commands, events
from disttest._protocol.events import BlindSpot, Observation
from disttest._torch import dispatcher, groups, hook, hooks
from disttest._torch.dispatcher import Operator
from disttest._trace.calls import Family
from disttest._trace.journal import Entry, Journal

__tracebackhide__ = True

_ISSUED = int(Entry.ISSUED)
_NEWER_DISTTEST = "Use a newer disttest, or another function of torch.distributed"
_PYTHON_GROUP = (
    "the calls of {}, a ProcessGroup written in Python, are not seen",
    "Write the backend as a function that returns one of torch's, or as a Backend in C++",
)


class Observer:
    """The owner of a rank's hooks, and of the chain of interceptors that each call passes."""

    def __init__(
        self,
        order: commands.Fork,
        handles: Handles,
        send: Callable[[object], None],
        describe: Callable[[object], None],
    ) -> None:
        """`describe` takes the descriptions of calls, and `send` the other events."""
        rank, size = order.rank or 0, order.size
        self.handles = handles
        self.journal: Journal = handles.journal
        self.call_table = CallTable(describe, rank, size)
        self.groups = GroupCreation(self.call_table, handles, order)
        file_log = FileLog(handles, send)
        self.stores = Stores(order.scratch, file_log)
        self.batches = Batches(self.call_table, handles)
        self.device_waits = DeviceWaits()
        self.aborted: set[str] = set()
        self.has_ended_a_group = False
        self._races = Races(rank, send, handles)
        self._training = watch_training(send, self.call_table, self.journal)
        self._fsdp = FsdpModules(self.call_table)
        self._files = Files(file_log)
        self._checkpoints = Checkpoints(self.call_table, lambda: file_log.is_on, send)
        self._skew = Skew(rank, size, order.seed)
        self._readers: dict[str, Reader] = {}
        self._blind_spots: dict[BlindSpot, None] = {}
        self._tell_blind_spot: Callable[[BlindSpot], None] = lambda spot: None
        self._before_record: list[Interceptor] = []
        self._after_record: list[Interceptor] = []
        self._is_installed = self._sees_data = self._sanitizes = self._sees_files = False
        self._tests = 0
        self.call_table.on_nccl_call = self._watch_nccl
        self.device_waits.after_all = self._races.complete_streams
        self._use([])
        if order.rank is not None:  # Already now, since a conftest may start a thread.
            self._races.uses.watch_new_threads()

    def append(self, link: Interceptor) -> None:
        """Adds an interceptor for good, which calls pass through once they are recorded."""
        if link not in self._after_record:
            self._after_record.append(link)
            self._use(self._before_record)

    def start_over(self, order: commands.Fork) -> None:
        """For a process that joins another job, with an empty journal and perhaps another rank."""
        rank, size = order.rank or 0, order.size
        self.handles.end_step()
        self.handles.is_active = True
        self.call_table.start_over(rank, size)
        self.groups.start_over()
        self._races.rank = rank
        self._tests = 0

    def tell_blind_spots(self, tell: Callable[[BlindSpot], None]) -> None:
        """Also tells of each as it arises, for a rank that may be killed before its result."""
        self._tell_blind_spot = tell
        hook.on_problem = self._tell_hooks_blind_spots
        self._tell_hooks_blind_spots()

    def on_training(self, tell: Callable[[], None]) -> None:
        """Tells when a test begins to train, and so will have more to report at its end."""
        self._training.on_start = tell

    def stay_out(self) -> None:
        self._races.uses.leave_new_threads()

    def install(self, sanitizes: bool, moves_data: bool = True) -> None:
        """To be called before any import of the user's, which may already wrap a model."""
        for row in hooks.OPERATORS:
            dispatcher.interpose(row, self._kernel)
        dispatcher.interpose_on_others(self._unknown_kernel)
        for row in hooks.BACKEND_METHODS:
            row.wrap(functools.partial(self._direct_call, row.name))
        for row in (*hooks.ABORTS, hooks.NCCL_ABORT):
            row.wrap(self._abort)
        hooks.SHUTDOWN.wrap(self._shutdown)
        for part in (self.handles, self.batches, self.stores, self._fsdp, self.groups):
            part.install()
        os.register_at_fork(after_in_child=lambda: setattr(self.handles, "is_active", False))
        self._is_installed, self._sanitizes = True, sanitizes and moves_data
        # Without a way to see its end, every call would seem to be in flight.
        self._sees_data = moves_data and hooks.work(Observation.WAITS, Observation.TENSOR_USES)
        interceptors.listeners.are_told = True
        self._sees_files = moves_data
        if moves_data:
            self._training.install()
            self._files.install()
            self._checkpoints.install()
            self.stores.watch_signals()
        if self._sanitizes:
            self.handles.after_wait = self._skew.after

    @contextlib.contextmanager
    def during_test(self, check_collectives: bool, *last: Interceptor) -> Iterator[None]:
        self._tests += 1
        self._fsdp.begin_test(self._tests)
        lasting: list[Interceptor] = [interceptors.check_peer] if check_collectives else []
        links = [self._races.intercept] if check_collectives and self._sees_data else []
        self._use([*lasting, *links, *self._training.begin_test(check_collectives), *last])
        if self._sees_files and check_collectives and self.call_table.place[1] > 1:
            self._files.begin_test()
        if self._sanitizes:
            self._skew.begin_test()
        try:
            yield
        finally:
            for part in (self._skew, self._races, self._training, self._files):
                part.end_test()
            self._use(lasting)

    def added_to(self, result: events.Finished, reports_blind_spots: bool) -> events.Finished:
        """Ends a step. Blind spots outside a test are kept for the next one."""
        if reports_blind_spots and self._is_installed:
            for group in groups.live():
                self._note_if_python(group)
            spots = (*hooks.blind_spots(), *self._blind_spots, *self._training.take_blind_spots())
            unused = () if self._training.is_installed else (Observation.REPLICAS, Observation.DATA)
            relevant = tuple(spot for spot in spots if spot.observation not in unused)
            result, self._blind_spots = dataclasses.replace(result, blind_spots=relevant), {}
        aborted, self.aborted = frozenset(self.aborted), set()
        return dataclasses.replace(
            result,
            saw_error=self.handles.saw_error or bool(aborted),
            aborted=aborted,
            never_waited=self.handles.end_step(),
        )

    def _use(self, links: list[Interceptor]) -> None:
        self._before_record = links
        self._issue = interceptors.chain([*links, self._record, *self._after_record])

    def _record(self, proceed: Proceed, invocation: Invocation) -> Any:
        known = invocation.known
        invocation.position = position = self.journal.append(_ISSUED, known.number)
        try:
            result = proceed(invocation)
        except Exception as error:
            self.handles.saw_error = True
            # This one waits inside the call, so its peers may well have seen it.
            has_waited = known.call.family == Family.MONITORED_BARRIER
            has_waited = has_waited and "monitoredBarrier" in str(error)
            self.journal.append(Entry.FAILED if has_waited else Entry.REFUSED, position)
            raise
        for listener in interceptors.listeners.on_call:
            listener(invocation)
        if known.blind_spot:
            self._add_blind_spot(known.blind_spot)
        if known.tracks_work and result is not None and (work := invocation.work_of(result)):
            self.handles.follow(work, position, known)
        return result

    def _kernel(self, operator: Operator) -> Callable[..., Any]:
        reader = self._readers[operator.name] = Reader(operator)
        handles, recognise = self.handles, self.call_table.recognise
        unbox_group, unbox_work = hooks.UNBOX_GROUP.value, hooks.UNBOX_WORK.value

        def work_of(result: Any) -> object:
            boxed = result[-1] if type(result) is tuple else result
            return None if boxed is None else unbox_work(boxed)

        def kernel(keys: Any, *args: Any) -> Any:
            backend = functools.partial(operator.redispatch, keys & operator.keys_below)
            known = error = None
            try:
                if handles.is_active:
                    group = unbox_group(args[reader.group_index])
                    caller = dispatcher.past_dispatch_modes(sys._getframe().f_back)
                    known = recognise(reader, group, args, caller)
            except Exception as caught:
                error = repr(caught)
            if known is None:
                return self._unread(backend(*args), operator.name, error)
            return self._issue(Invocation(known, group, args, backend, work_of, operator))

        return kernel

    def _unknown_kernel(self, operator: Operator) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            result = operator.redispatch(keys & operator.keys_below, *args, **kwargs)
            return self._unread(result, operator.name, "disttest does not know it")

        return kernel

    def _direct_call(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        reader = self._readers.get(direct_calls.operator_name(name))

        def method(backend: Any, *args: Any, **kwargs: Any) -> Any:
            def call(*_: object) -> Any:
                return original(backend, *args, **kwargs)

            caller = sys._getframe().f_back
            # A backend written in Python may pass a call that was seen already on to another.
            is_nested = any(map(interceptors.inside_backend, frames.outward(caller)))
            if reader is None or is_nested or not self.handles.is_active:
                return call()
            if (owner := groups.owner_of(backend)) is None:
                if backend.size() > 1:
                    self.note_blind_spot(*UNKNOWN_GROUP)
                return call()
            known = error = None
            try:
                read = direct_calls.as_arguments(reader.operator, *owner, args, kwargs)
                known = self.call_table.recognise(reader, owner[0], read, caller)
            except Exception as caught:
                error = repr(caught)
            if known is None:
                return self._unread(call(), name, error)
            invocation = Invocation(known, owner[0], read, call, _as_work, reader.operator, True)
            return self._issue(invocation)

        return method

    def _unread(self, result: Any, name: str, why: str | None) -> Any:
        """Passes on the result of a call that the backend has taken, but that is not recorded."""
        if why is not None:
            self.note_blind_spot(f"a call of {name} could not be read ({why})", _NEWER_DISTTEST)
        return result

    def note_blind_spot(self, reason: str, remedy: str) -> None:
        site = frames.site_of(sys._getframe())
        self._add_blind_spot(BlindSpot(Observation.CALLS, reason, remedy, site))

    def _add_blind_spot(self, spot: BlindSpot) -> None:
        if spot not in self._blind_spots:
            self._blind_spots[spot] = None
            self._tell_blind_spot(spot)

    def _tell_hooks_blind_spots(self) -> None:
        for spot in hooks.blind_spots():
            self._tell_blind_spot(spot)

    def _note_if_python(self, group: dist.ProcessGroup) -> None:
        if type(group) is not dist.ProcessGroup and self.call_table.obstacle(group, "cpu"):
            reason, remedy = _PYTHON_GROUP
            self.note_blind_spot(reason.format(type(group).__name__), remedy)

    def _watch_nccl(self) -> None:
        self.device_waits.install()
        self.append(self.batches.intercept)
        self.append(devices.intercept)

    def _abort(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def abort(target: Any, *args: Any, **kwargs: Any) -> Any:
            is_group = isinstance(target, dist.ProcessGroup)
            group: Any = target if is_group else (groups.owner_of(target) or [None])[0]
            self.aborted.add(group.group_name if group in groups.live() else "")
            return original(target, *args, **kwargs)

        return abort

    def _shutdown(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def shutdown(group: dist.ProcessGroup) -> Any:
            self.has_ended_a_group = True
            self._note_if_python(group)
            self.call_table.note_destroyed(group)
            self.handles.let_go()
            return original(group)

        return shutdown


def _as_work(result: object) -> object:
    return result if isinstance(result, dist.Work) else None
