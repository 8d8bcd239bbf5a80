"""Watches waits for the keys of a store, and the order that stores give to ranks."""

from __future__ import annotations

import datetime
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns as now  # By name, or a test's mock would get the call.
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from disttest._config.environment import LOOPBACK
from disttest._observer.files.log import FileLog
from disttest._platform import frames, process_table
from disttest._protocol import commands
from disttest._protocol.places import ranks_by_node
from disttest._torch import groups, hooks
from disttest._trace.calls import Call, Family

__tracebackhide__ = True

_GIVE = ("set", "multi_set", "append", "queue_push", "delete_key")
_GIVE_AND_TAKE = ("add", "compare_set", "barrier")


class StoreWait(NamedTuple):
    """One thread's wait for keys."""

    call: Call
    serial: int
    """Tells it from the next wait for the same keys."""
    open_to_others: bool
    """Whether a process that is no rank might set them."""


class Stores:
    """The wrappers of a store's waiting methods. A probe reads their frames."""

    def __init__(self, scratch: Path, log: FileLog) -> None:
        self._log = log
        self._held: tuple[str, int | None] | None = None
        self._local_ranks: tuple[int, ...] = ()
        self._has_several_zygotes = False
        self._scratch = scratch
        self._codes: list[CodeType | None] = []
        self._serials = itertools.count()

    def install(self) -> None:
        self._codes = [
            row.wrap(functools.partial(self._use, row.name)) for row in hooks.STORE_WAITS
        ]

    def watch_signals(self) -> None:
        """Wraps the other methods too, and the two ways in which ranks meet through a store."""
        for row in (*hooks.STORE_READS, *hooks.STORE_WRITES):
            row.wrap(functools.partial(self._use, row.name))
        hooks.TCP_STORE.wrap(self._connect)
        groups.around_making(self._make_group)

    def note_gang(self, start: commands.Start, order: commands.Fork) -> None:
        self._held = order.holder.variables.get("MASTER_ADDR", LOOPBACK), start.held_port
        spans_hosts = start.store_file is None
        self._has_several_zygotes = spans_hosts or start.sanitizes
        here = ranks_by_node(order.place.layout)[order.place.node]
        self._local_ranks = start.pids[here.start : here.stop] if spans_hosts else start.pids

    def hides_helpers(self) -> bool:
        """Whether a process here might set a key, and the ranks of another zygote cannot see it."""
        return self._has_several_zygotes and self._has_helpers()

    def wait_at(self, frame: FrameType) -> StoreWait | None:
        names = frame.f_locals if any(frame.f_code is code for code in self._codes) else {}
        if "serial" not in names:
            return None
        store = names["store"]
        given: list[Any] = [*names["args"], *names["kwargs"].values()]
        keys, *rest = given
        limit = next((each for each in rest if isinstance(each, datetime.timedelta)), store.timeout)
        chain = frames.chain(frames.places_of(frame))
        call = Call(
            f"store.{frame.f_code.co_name}",
            Family.STORE,
            None,
            frames.site_in(chain),
            keys=(keys,) if isinstance(keys, str) else tuple(map(str, keys)),
            timeout=limit.total_seconds() or None,
            chain=chain,
        )
        return StoreWait(call, names["serial"], self._is_open(groups.innermost_store(store)))

    def _use(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(store: object, *args: Any, **kwargs: Any) -> Any:
            serial, began = next(self._serials), now()  # noqa: F841
            result = original(store, *args, **kwargs)
            if self._log.is_on and (name != "check" or result):
                self._note_signal(name, [*args, *kwargs.values()], began)
            return result

        return method

    def _note_signal(self, name: str, given: list[Any], began: int) -> None:
        first = next((each for each in given if isinstance(each, str | bytes | list | tuple)), ())
        keys = [first] if isinstance(first, str | bytes) else first
        # The same key has other prefixes in the stores that wrap this one.
        names = [os.fsdecode(key).rpartition("/")[2] for key in keys]
        gives = name in _GIVE or (name in _GIVE_AND_TAKE and (name, given[1:]) != ("add", [0]))
        names += ["/count"] * (name in ("set", "num_keys"))
        self._log.signal(names, began, gives, takes=name not in _GIVE)

    def _connect(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def connect(store: object, *args: Any, **kwargs: Any) -> None:
            began = now()
            original(store, *args, **kwargs)
            self._log.signal(["/connect"], began, gives=True, takes=True)

        return connect

    def _make_group(self, make: Callable[..., Any], given: dict[str, Any]) -> Any:
        began = now()
        group, _ = result = make(**given)
        if self._log.is_on and isinstance(group, dist.ProcessGroup):
            self._log.signal([f"/group {given['group_name']}"], began, gives=True, takes=True)
        return result

    def _is_open(self, store: Any) -> bool:
        if isinstance(store, dist.HashStore):
            return False
        is_private = False
        if isinstance(store, dist.FileStore):
            is_private = Path(store.path).resolve().is_relative_to(self._scratch.resolve())  # type: ignore[attr-defined]
        elif isinstance(store, dist.TCPStore):
            host = LOOPBACK if store.host in ("localhost", "::1") else store.host
            is_private = self._held in ((host, store.port), (store.host, store.port)) or (
                host == LOOPBACK and process_table.any_listens_on(self._local_ranks, store.port)
            )
        return not is_private or self._has_helpers()

    def _has_helpers(self) -> bool:
        # The zygote adopts what a rank has started and let go of.
        others = process_table.helpers_of([*self._local_ranks, os.getppid()])
        return not all(map(process_table.is_holder, others))
