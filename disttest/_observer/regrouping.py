"""Watches the calls that make a group out of another: by splitting, shrinking or reconfiguring."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from disttest import _backends
from disttest._observer.call_table import CallTable
from disttest._observer.handles import Handles
from disttest._platform import frames
from disttest._protocol import commands
from disttest._torch import groups, hooks, nccl, source_files
from disttest._trace.calls import NEW_GROUP_QUEUE, Call, Family, Group
from disttest._trace.journal import Entry

__tracebackhide__ = True


class Regrouping:
    """The wrappers of those calls. Each is recorded in a queue of the ranks that must make it."""

    def __init__(self, call_table: CallTable, handles: Handles, order: commands.Fork) -> None:
        self._call_table = call_table
        self._handles = handles
        self._scratch = order.scratch
        self._is_active: Callable[[], bool] = bool
        self._survivors: tuple[int, ...] = ()
        """Those of the group that is being shrunk."""

    @property
    def _rank(self) -> int:
        return self._call_table.place[0]

    def install(self, is_active: Callable[[], bool]) -> None:
        self._is_active = is_active
        groups.around_making(self._make)
        hooks.SPLIT_GROUP.wrap(self._split)
        hooks.SHRINK.wrap(self._shrink)
        hooks.FINISH_SHRINKING.wrap(self._finish_shrinking)
        hooks.RECONFIGURE_HANDLE.wrap(self._give_handle)
        hooks.RECONFIGURE.wrap(self._reconfigure)

    def wait_at(self, frame: FrameType) -> Call | None:
        """The call in which a thread with that innermost frame waits for other ranks."""
        own = (each for each in frames.outward(frame) if each.f_code is _waiting_in.__code__)
        return next((each.f_locals["call"] for each in own), None)

    def _make(self, original: Callable[..., Any], given: dict[str, Any]) -> Any:
        call, world = None, dist.group.WORLD
        if world is not None and self._is_active() and nccl.splits_default_group(given):
            call = self._record_split("new_group", world, given.get("timeout"))
        return _waiting_in(call if call and call.rules.on_stream else None, original, **given)

    def _split(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def split(parent: dist.ProcessGroup, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
            call = self._record_split("split_group", parent, kwargs.get("timeout"))
            if call and call.group and not call.rules.on_stream:
                # gloo waits only for the members, which is seen if torch registers their groups.
                is_registered = sys._getframe(1).f_code.co_filename == source_files.C10D
                members = tuple(each for at, each in enumerate(call.group.members) if at in ranks)
                group = Group(kwargs.get("group_name", ""), members, "")
                call = dataclasses.replace(call, group=group) if is_registered else None
            return _waiting_in(call, original, parent, ranks, *args, **kwargs)

        return split

    def _shrink(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def shrink(backend: Any, ranks_to_exclude: list[int], *args: Any, **kwargs: Any) -> Any:
            self._survivors, call = (), None
            if (owner := groups.owner_of(backend)) and (old := self._call_table.identify(*owner)):
                places = enumerate(old.members)
                self._survivors = tuple(each for at, each in places if at not in ranks_to_exclude)
                queue = _queue(f"shrink {old.name}", self._survivors, old.backend)
                call = self._record("shrink_group", queue, groups.timeouts().get(old.name))
            return _waiting_in(call, original, backend, ranks_to_exclude, *args, **kwargs)

        return shrink

    def _finish_shrinking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def finish(*args: Any, **kwargs: Any) -> Any:
            group = original(*args, **kwargs)
            self._call_table.set_members(group, self._survivors)
            return group

        return finish

    def _give_handle(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_handle(group: dist.ProcessGroup) -> Any:
            handle = original(group)
            if not (path := self._owner_file(handle)).exists() or _rank_in(path) != self._rank:
                path.write_text(str(self._rank))
            return handle

        return get_handle

    def _reconfigure(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def reconfigure(group: dist.ProcessGroup, opts: Any) -> Any:
            # A list gives the order, and a set is sorted (getOrderedReconfigureHandles in torch).
            handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
            paths = list(map(self._owner_file, handles))
            members = tuple(map(_rank_in, paths)) if all(map(Path.exists, paths)) else ()
            limit = _seconds(opts.timeout) or groups.timeouts().get(group.group_name)
            call = self._record("reconfigure", _queue(f"reconfigure {opts.uuid}", members), limit)
            self._call_table.keep_members()
            self._handles.saw_error = True  # As after an abort, the next test needs new ranks.
            work = _waiting_in(call, original, group, opts)
            self._call_table.set_members(group, members, opts.uuid)
            return work

        return reconfigure

    def _owner_file(self, handle: str) -> Path:
        """It holds the rank that gave the handle out, which a handle does not tell."""
        return self._scratch / f"handle-{hashlib.sha256(handle.encode()).hexdigest()}"

    def _record_split(
        self, operation: str, parent: dist.ProcessGroup, timeout: datetime.timedelta | None
    ) -> Call | None:
        if (old := self._call_table.identify(parent, nccl.device_served(parent) or "cpu")) is None:
            return None
        backend = old.backend if _backends.named(old.backend).is_ordered else ""
        queue = _queue(f"split {old.name}", old.members, backend)
        return self._record(operation, queue, _seconds(timeout), is_split=True)

    def _record(
        self, operation: str, queue: Group, timeout: float | None, is_split: bool = False
    ) -> Call | None:
        if self._rank not in queue.members or not self._is_active():
            return None
        call = Call(
            operation, Family.NEW_GROUP, queue, timeout=timeout, blocking=False, is_split=is_split
        )
        known = self._call_table.enter(call, sys._getframe())
        self._handles.journal.append(Entry.ISSUED, known.number)
        return known.call


def _waiting_in(call: Call | None, original: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """A probe finds the call in this frame."""
    return original(*args, **kw)


def _queue(name: str, members: tuple[int, ...], backend: str = "") -> Group:
    return Group(f"{NEW_GROUP_QUEUE} {name}", members, backend)


def _rank_in(path: Path) -> int:
    return int(path.read_text())


def _seconds(timeout: datetime.timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout else None
