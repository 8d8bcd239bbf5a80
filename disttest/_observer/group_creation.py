"""Watches the making of process groups."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch.distributed as dist

from disttest._observer.call_table import CallTable
from disttest._observer.handles import Handles
from disttest._observer.regrouping import Regrouping
from disttest._platform import frames
from disttest._protocol import commands
from disttest._torch import groups, hooks
from disttest._trace.calls import NEW_GROUP_QUEUE, Call, Family, Group
from disttest._trace.journal import Entry


class GroupCreation:
    """The recorder of each new_group, since torch tells groups apart only by their order."""

    def __init__(self, call_table: CallTable, handles: Handles, order: commands.Fork) -> None:
        self.divert: Callable[[tuple[int, ...], int, FrameType | None], None] | None = None
        """Takes each list of ranks, the count of default groups and the caller, if it is set."""
        self._call_table = call_table
        self._handles = handles
        self._regrouping = Regrouping(call_table, handles, order)
        self._worlds = 0

    def install(self) -> None:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def name_group(
                ranks: Sequence[int], use_hashed_name: bool, *args: Any, **kwargs: Any
            ) -> Any:
                if dist.group.WORLD is None:
                    self._worlds += 1  # The count starts again with each default group.
                elif self._handles.is_active and not use_hashed_name:
                    self._record(tuple(map(int, ranks)), sys._getframe().f_back)
                return original(ranks, use_hashed_name, *args, **kwargs)

            return name_group

        hooks.GROUP_NAMING.wrap(wrap)
        self._regrouping.install(lambda: self._handles.is_active and self.divert is None)

    def start_over(self) -> None:
        """For another job, whose members have had different numbers of default groups."""
        self._worlds = 0

    def rendezvous_at(self, frame: FrameType) -> Call | None:
        """The group that a thread's innermost frame is waiting to connect."""
        if call := self._regrouping.wait_at(frame):
            return call
        if (creation := groups.being_made(frame)) is None:
            return None
        name, listed, size, timeout, operation = creation
        members = self._call_table.renumbered(listed) if listed else tuple(range(size))
        _, world_size = self._call_table.place
        if not members or (not listed and size != world_size):
            return None
        group = Group(name, members, "", is_default=not listed)
        chain = frames.chain(frames.places_of(frame))
        site = frames.site_in(chain)
        return Call(operation, Family.NEW_GROUP, group, site, timeout=timeout, chain=chain)

    def _record(self, ranks: tuple[int, ...], caller: FrameType | None) -> None:
        world = dist.group.WORLD
        if self.divert is not None:
            self.divert(ranks, self._worlds, caller)
        elif world is not None and any(
            self._call_table.identify(world, each) for each in ("cpu", "cuda")
        ):
            queue = Group(
                f"{NEW_GROUP_QUEUE} {self._worlds}", self._call_table.members_of(world), ""
            )
            call = Call("new_group", Family.NEW_GROUP, queue, listed=ranks)
            self._handles.journal.append(Entry.ISSUED, self._call_table.enter(call, caller).number)
