"""Registers the backend, and takes over each of its calls just before gloo would get it."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any

import pytest
import torch
import torch.distributed as dist

from disttest import _backends
from disttest._nccl_sim import collectives, refusals
from disttest._nccl_sim.transfers import Handle
from disttest._observer.handles import Handles
from disttest._observer.interceptors import Invocation, Proceed
from disttest._observer.memory import tensors_in
from disttest._protocol.events import Observation
from disttest._torch import gloo, groups, hooks, nccl, training
from disttest._torch.dispatcher import Operator
from disttest._torch.hook import Feature
from disttest._trace.calls import Call, Family
from disttest._trace.journal import Entry

__tracebackhide__ = True


class _Communicator:
    """The calls in flight on one of NCCL's queues, and what it has been connected for."""

    def __init__(self) -> None:
        self.transfers: collections.deque[Handle] = collections.deque()
        self.collectives: collections.deque[tuple[Any, set[int]]] = collections.deque()
        """The handle of each, and the addresses of its storages."""
        self._connected_in: dict[object, int | None] = {}
        """The test, or None for an import or a wide fixture, on which every test can rely."""

    def connect(self, purposes: Iterable[object], test: int | None) -> bool:
        """Returns whether any of them is new."""
        new = [each for each in purposes if self._connected_in.get(each, -1) not in (None, test)]
        self._connected_in.update(dict.fromkeys(new, test))
        return bool(new)

    def note_collective(self, work: Any, storages: set[int]) -> None:
        while self.collectives and self.collectives[0][0].is_completed():
            self.collectives.popleft()
        self.collectives.append((work, storages))

    def await_users_of(self, storages: set[int]) -> None:
        """A copy is made at the call, where NCCL would read only after the earlier calls."""
        for work, used in reversed(list(self.collectives)):
            if not storages.isdisjoint(used):
                work.wait()
                return


class _Batch:
    """The calls between the start of a batch and its end."""

    def __init__(self) -> None:
        self.works: list[Any] = []
        self.to_self: dict[Family, list[torch.Tensor]] = {Family.SEND: [], Family.RECV: []}


class Simulation:
    """The last interceptor, and the pytest plugin that tells it which calls are a test's own."""

    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._communicators = weakref.WeakKeyDictionary[Any, dict[int | None, _Communicator]]()
        self._batches: dict[int, _Batch] = {}
        self._futures = weakref.WeakKeyDictionary[object, Any]()
        """For the handles whose own future would give the copies."""
        self._unseen_errors: list[Exception] = []
        self._test: int | None = None
        self._tests = itertools.count()

    def install(self) -> None:
        """To be called before the observer wraps the same methods."""
        hooks.require(Feature.NCCL_SIM, Observation.CALLS, Observation.WAITS, Observation.BATCHES)
        dist.Backend.register_backend(_backends.NCCL_SIM.name, gloo.serial_backend, devices=["cpu"])
        gloo.add_features(lambda each: _is_simulated((groups.owner_of(each) or [None])[0]))
        groups.around_making(_make_unbound)
        training.allow_bfloat16_hooks(_is_simulated)
        hooks.GET_FUTURE.wrap(self._get_future)
        hooks.START_BATCH.wrap(self._start_batch)
        hooks.END_BATCH.wrap(self._end_batch)

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        operator, call = invocation.operator, invocation.known.call
        if invocation.is_direct or not _is_simulated(invocation.group):
            return proceed(invocation)
        member = invocation.group.rank()
        rank = call.group.members[member] if call.group else member
        refusals.check(operator.name, call, invocation.args, rank)
        communicator = self._communicator(invocation.group, call.communicator.peer)
        is_lazy = not call.variant.is_eager and call.communicator.peer is None
        if is_lazy and communicator.connect(["itself"], self._test):
            self._handles.journal.append(Entry.MAKES_COMMUNICATOR, invocation.position or 0)
        if communicator.connect(_connections(call, rank), self._test):
            self._handles.journal.append(Entry.CONNECTS, invocation.position or 0)
        if call.point_to_point:
            return self._transfer(proceed, invocation, communicator, to_self=call.peer == rank)
        if not collectives.is_the_same_on_gloo(call):
            invocation.backend = functools.partial(self._staged, invocation, operator, communicator)
        result = proceed(invocation)
        del invocation.backend  # It may refer to the invocation, and so keep the tensors alive.
        work: Any = invocation.work_of(result)
        if call.batched:
            self._batches[threading.get_ident()].works.append(work)
        if not call.blocking:
            communicator.note_collective(work, _storages(invocation.args))
        return result

    def raise_unseen_error(self) -> None:
        """gloo's handle says nothing of a failure in the callback that writes the result."""
        if self._unseen_errors:
            error, self._unseen_errors = self._unseen_errors[0], []
            raise RuntimeError("nccl_sim could not write a collective's result") from error

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._test = next(self._tests)
        try:
            return (yield)
        finally:
            self._test = None
            for communicators in list(self._communicators.values()):
                for communicator in communicators.values():
                    communicator.collectives.clear()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self.raise_unseen_error()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        test = self._test
        self._test = test if fixturedef.scope == "function" else None
        try:
            return (yield)
        finally:
            self._test = test

    def _communicator(self, group: dist.ProcessGroup, peer: int | None) -> _Communicator:
        by_peer = self._communicators.setdefault(group, collections.defaultdict(_Communicator))
        return by_peer[peer]

    def _staged(
        self, invocation: Invocation, operator: Operator, communicator: _Communicator, *args: Any
    ) -> Any:
        """The handle is gloo's own, whose wait returns only after its future's callbacks."""
        communicator.await_users_of(_storages(args))
        backend = dict(groups.backends_of(invocation.group))["cpu"]
        given = dict(zip(operator.arguments, args, strict=False))
        staged = collectives.stage(backend, invocation.known.call, args, given)
        copy_back, outputs = staged.copy_back, list(tensors_in(args[0]))

        def finish(done: Any) -> list[torch.Tensor]:
            done.value()
            try:
                with torch.inference_mode():  # Or it could not write to a tensor made there.
                    copy_back()
            except Exception as error:
                self._unseen_errors.append(error)
                raise
            return outputs

        self._futures[staged.work] = staged.work.get_future().then(finish)
        invocation.work_of = lambda _: staged.work  # That keeps this very object alive, too.
        return (args[0], staged.work.boxed()) if operator.returns_outputs else staged.work.boxed()

    def _get_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_future(work: object) -> Any:
            future = self._futures.get(work)
            return original(work) if future is None else future

        return get_future

    def _transfer(
        self, proceed: Proceed, invocation: Invocation, communicator: _Communicator, to_self: bool
    ) -> Any:
        call, (tensors, group, peer, _) = invocation.known.call, invocation.args
        memory = tensors[0].data.as_strided([tensors[0].numel()], [1])
        batch = self._batches[threading.get_ident()] if call.batched else None
        if batch and to_self:
            batch.to_self[call.family].append(memory)
            result = groups.finished_work([]).boxed()
        else:
            invocation.args = ([memory], group, peer, 0)
            result = proceed(invocation)
        work = invocation.work_of(result)
        if batch:
            batch.works.append(work)
            return result
        invocation.work_of = lambda _: work  # The recorder follows gloo's own, inside the handle.
        return Handle([work], tensors, communicator.transfers, self._handles).boxed()

    def _start_batch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def start(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
            if _is_simulated(group):
                self._batches[threading.get_ident()] = _Batch()
            else:
                original(group, *args, **kwargs)

        return start

    def _end_batch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def end(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if not _is_simulated(group):
                return original(group, *args, **kwargs)
            batch = self._batches.pop(threading.get_ident())
            # A message without its partner, or of another size, is found in the journal.
            for sent, buffer in zip(*batch.to_self.values(), strict=False):
                if (sent.dtype, len(sent)) == (buffer.dtype, len(buffer)):
                    ctypes.memmove(buffer.data_ptr(), sent.data_ptr(), sent.nbytes)  # Unwatched.
            return Handle(batch.works, [], self._communicator(group, None).transfers, self._handles)

        return end


def _connections(call: Call, rank: int) -> list[object]:
    """Those that NCCL makes at their first use, while the host waits for the other side.

    p2pTaskAppend in its enqueue.cc asks for one for each peer and direction, and ncclPrepareTasks
    for those of collectives. ncclTransportP2pSetup in transport.cc makes them.
    """
    others = [each for each in call.group.members if each != rank] if call.group else []
    if call.point_to_point:
        return [(call.family, call.peer)] if call.peer != rank else []
    # torch builds these three from sends and receives.
    if call.family == Family.ALL_TO_ALL:
        return list(itertools.product((Family.SEND, Family.RECV), others))
    if call.family in (Family.GATHER, Family.SCATTER):
        side = (
            Family.SEND if (call.family == Family.SCATTER) == (rank == call.root) else Family.RECV
        )
        return [(side, each) for each in (others if rank == call.root else [call.root])]
    return ["collectives"]


def _make_unbound(original: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Takes a `device_id` for its effect on NCCL's rules alone. A new group inherits it."""
    if not _backends.uses(str(given["backend"]), _backends.NCCL_SIM):
        return original(**given)
    is_bound = given.get("device_id") is not None or dist.group.WORLD in nccl.bound_in_simulation
    group, _ = made = original(**{**given, "device_id": None})
    if is_bound and isinstance(group, dist.ProcessGroup):
        nccl.bound_in_simulation.add(group)
    return made


def _is_simulated(group: Any) -> bool:
    return groups.backend_name(group, "cpu") == _backends.NCCL_SIM.name


def _storages(args: tuple[Any, ...]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors_in(args[:2])}
