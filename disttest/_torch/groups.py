"""torch's process groups and stores."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from disttest._config.environment import AGENT_STORE_VARIABLE, variables_set
from disttest._torch import hooks, source_files


class GroupArguments(NamedTuple):
    """The arguments with which torch makes a group."""

    name: str
    members: tuple[int, ...]
    """Empty for the default group."""
    size: int
    timeout: float
    operation: str

    @classmethod
    def of(cls, given: dict[str, Any]) -> GroupArguments:
        timeout = given["timeout"].total_seconds() if given.get("timeout") else math.inf
        members = tuple(given["global_ranks_in_group"])
        operation = "new_group" if members else "init_process_group"
        return cls(given["group_name"], members, given["group_size"], timeout, operation)


@hooks.LIVE_GROUPS.guard(())
def live() -> list[Any]:
    return list(hooks.LIVE_GROUPS.get())


@hooks.BACKEND_CONFIG.guard(None)
def backend_name(group: object, device_type: str) -> str | None:
    """That of the group's backend for such tensors. None if torch has no record of one."""
    if group not in hooks.LIVE_GROUPS.get():
        return None
    pairs = [pair.partition(":") for pair in hooks.BACKEND_CONFIG.value(group).split(",")]
    return {device: backend for device, _, backend in pairs}.get(device_type)


@hooks.GET_BACKEND.guard(())
def backends_of(group: object) -> list[tuple[str, Any]]:
    """Each type of device, with the backend object that serves it."""
    devices = sorted(hooks.DEVICE_TYPES.of(group), key=lambda device: device.type)
    return [(device.type, hooks.GET_BACKEND.of(group)(device)) for device in devices]


def owner_of(backend: object) -> tuple[dist.ProcessGroup, str] | None:
    """The group that has this backend object, and the type of device that it serves."""
    pairs = ((group, *pair) for group in live() for pair in backends_of(group))
    return next(((group, device) for group, device, each in pairs if each is backend), None)


def timeouts() -> dict[str, float]:
    """The seconds after which a call on each group fails, by the group's name."""
    return {name: _timeout_of(group) for group, name in _names().copy().items()}


@hooks.GROUP_TIMEOUT.guard(0.0)  # With that, no wait is taken for a deadlock.
def _timeout_of(group: object) -> float:
    backends = [getattr(each, "wrapped_pg", each) for _, each in backends_of(group)]
    found = [hooks.GROUP_TIMEOUT.of(each.options) for each in backends if _has_options(each)]
    return min((each.total_seconds() or math.inf for each in found), default=math.inf)


def _has_options(backend: Any) -> bool:
    """A backend of the user's own need not."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return backend.options is not None
    return False


@hooks.GROUP_NAMES.guard({})
def _names() -> Any:
    return hooks.GROUP_NAMES.get()


@contextlib.contextmanager
def hidden(groups: Iterable[object]) -> Iterator[None]:
    """Keeps them out of the count of live groups, which torch hashes into a name."""
    names: dict[Any, Any] = _names()
    taken = {group: names.pop(group) for group in groups if group in names}
    try:
        yield
    finally:
        names.update(taken)


def around_making(around: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """Has `around(make, arguments)` make each new group. `make` takes the arguments by name."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(original).parameters)

        @functools.wraps(original)
        def make(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(original, dict(zip(names, args, strict=False)) | kwargs)

        return make

    hooks.MAKE_GROUP.wrap(wrap)


@hooks.MAKE_GROUP.guard(None)
def being_made(frame: FrameType) -> GroupArguments | None:
    """The group that a thread with that innermost frame is making."""
    while frame.f_code is not inspect.unwrap(hooks.MAKE_GROUP.value).__code__:
        # From torch 2.14 the backend is made by a function that this one calls.
        if frame.f_back is None or not source_files.is_distributed(frame.f_code.co_filename):
            return None
        frame = frame.f_back
    return GroupArguments.of(frame.f_locals)


@hooks.OPEN_BATCHES.guard(False)
def is_coalescing() -> bool:
    return bool(hooks.OPEN_BATCHES.get())


def source_of(work: object) -> int | None:
    """Within its group, the rank that a finished receive has heard from, if its backend tells."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return int(hooks.SOURCE_RANK.of(work)())
    return None


@hooks.INNER_STORE.guard(None)
def innermost_store(store: dist.Store) -> object:
    return hooks.INNER_STORE.of(store) if isinstance(store, dist.PrefixStore) else store


@contextlib.contextmanager
def uses_reported(tell: Callable[[], None]) -> Iterator[None]:
    """Calls `tell` whenever code asks for the default group, or at once if that cannot be seen."""
    if not hooks.DEFAULT_GROUP.is_present() or not isinstance(hooks.DEFAULT_GROUP.value, property):
        tell()
    original = hooks.DEFAULT_GROUP.value

    def get(world: object) -> object:
        tell()
        return original.fget(world)

    hooks.DEFAULT_GROUP.set(original.getter(get))
    try:
        yield
    finally:
        hooks.DEFAULT_GROUP.set(original)


@hooks.RPC_IS_RUNNING.guard(False)
def rpc_is_running() -> bool:
    return bool(hooks.RPC_IS_RUNNING.value())


def join_held_store(held_port: int) -> None:
    """Makes `env://` a client of the harness's store, and leaves a test's own port to the test."""
    joins = 0

    def wrap(create: Callable[..., Any]) -> Callable[..., Any]:
        def create_store(host: str, port: int, *args: Any, **kwargs: Any) -> Any:
            nonlocal joins
            with variables_set({AGENT_STORE_VARIABLE: str(port == held_port)}):
                store = create(host, port, *args, **kwargs)
            if port != held_port:
                return store
            # A later group must not read the addresses that an earlier one left in the store.
            joins += 1
            return store if joins == 1 else dist.PrefixStore(f"join-{joins}", store)

        return create_store

    hooks.CREATE_STORE.wrap(wrap)


def finished_work(result: list[torch.Tensor]) -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return hooks.FINISHED_WORK.value(future)
