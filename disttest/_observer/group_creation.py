"""Watches the making of process groups."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch.distributed as dist

from disttest._observer.call_table import CallTable
from disttest._platform import frames
from disttest._torch import groups, hooks
from disttest._trace.calls import NEW_GROUP_QUEUE, Call, Family, Group
from disttest._trace.journal import Entry, Journal


class GroupCreation:
    """The recorder of each new_group, since torch tells groups apart only by their order."""

    def __init__(self, call_table: CallTable, journal: Journal, size: int) -> None:
        self.divert: Callable[[tuple[int, ...], int, FrameType | None], None] | None = None
        """Takes each list of ranks, the count of default groups and the caller, if it is set."""
        self._call_table = call_table
        self._journal = journal
        self._size = size
        self._worlds = 0

    def install(self, is_active: Callable[[], bool]) -> None:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def name_group(
                ranks: Sequence[int], use_hashed_name: bool, *args: Any, **kwargs: Any
            ) -> Any:
                if dist.group.WORLD is None:
                    self._worlds += 1  # The count starts again with each default group.
                elif is_active() and not use_hashed_name:
                    self._record(tuple(map(int, ranks)), sys._getframe().f_back)
                return original(ranks, use_hashed_name, *args, **kwargs)

            return name_group

        hooks.GROUP_NAMING.wrap(wrap)

    def rendezvous_at(self, frame: FrameType) -> Call | None:
        """The group that a thread's innermost frame is waiting to connect."""
        if (creation := groups.being_made(frame)) is None:
            return None
        name, members, size, timeout = creation
        if not members and size != self._size:
            return None
        group = Group(name, members or tuple(range(size)), "", is_default=not members)
        operation = "new_group" if members else "init_process_group"
        places = list(frames.places_of(frame))
        chain = frames.chain(places)
        site = frames.site_in(chain)
        return Call(operation, Family.NEW_GROUP, group, site, timeout=timeout, chain=chain)

    def _record(self, ranks: tuple[int, ...], caller: FrameType | None) -> None:
        world = dist.group.WORLD
        if self.divert is not None:
            self.divert(ranks, self._worlds, caller)
        elif world is not None and any(
            self._call_table.identify(world, each) for each in ("cpu", "cuda")
        ):
            queue = Group(f"{NEW_GROUP_QUEUE} {self._worlds}", tuple(range(self._size)), "")
            call = Call("new_group", Family.NEW_GROUP, queue, listed=ranks)
            self._journal.append(Entry.ISSUED, self._call_table.enter(call, caller).number)
