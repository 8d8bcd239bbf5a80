"""Keeps a rank's calls in its own memory, and packs them for the controller at the end."""

from __future__ import annotations

import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NoReturn, TypeVar

import pytest

from disttest._dry_run.messages import Limitation, Mark, NewGroup, Program, Trace, Undecided
from disttest._platform import frames
from disttest._protocol import events
from disttest._trace.calls import Call, Family, Group
from disttest._trace.journal import Entry, Journal

__tracebackhide__ = True

_Key = TypeVar("_Key", bound=Hashable)


class LocalJournal(Journal):
    """The journal of a rank that runs alone. Nobody reads it meanwhile, so it is no ring."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._lock = threading.RLock()
        self._positions = itertools.count()
        self._entries: dict[int, tuple[int, int]] = {}
        """By position. The garbage collector may add one in the middle of `append`."""
        self._calls: dict[int, Call] = {}
        self._new_groups: list[NewGroup] = []
        self._new_group_runs: list[int] = []
        self._new_group_lines: dict[tuple[int, ...], tuple[Call, object]] = {}
        self._is_sent = False

    @property
    def length(self) -> int:
        return len(self._entries)

    def append(self, kind: int, value: int) -> int:
        self._entries[position := next(self._positions)] = (kind, value)
        return position

    def describe(self, event: object) -> None:
        assert isinstance(event, events.Described)
        self._calls[event.number] = event.call

    def replace(self, position: int, call: Call) -> None:
        """Gives the call at that position a fuller description."""
        self._calls[~position] = call
        self._entries[position] = (Entry.ISSUED, ~position)

    def note_new_group(self, listed: tuple[int, ...], world: int, caller: FrameType | None) -> None:
        """A large mesh has thousands, and the same on every rank, so they are kept apart."""
        if (key := tuple(frames.chain_key(caller))) not in self._new_group_lines:
            places = list(frames.places_of(caller))
            site, chain = frames.user_site(places), frames.chain(places)
            codes = [each.f_code for each in frames.outward(caller)]  # The key holds their ids.
            call = Call("new_group", Family.NEW_GROUP, None, site, chain=chain)
            self._new_group_lines[key] = call, codes
        with self._lock:
            if self._entries.get(self.length - 1, (None,))[0] != Mark.NEW_GROUPS:
                self.append(Mark.NEW_GROUPS, len(self._new_group_runs))
                self._new_group_runs.append(0)
            self._new_group_runs[-1] += 1
            self._new_groups.append(NewGroup(self._new_group_lines[key][0], listed, world))

    def give_up(self, need: Limitation, by: str = "", source: Call | None = None) -> NoReturn:
        """Leaves the test. Whatever the rank does from here on counts for nothing."""
        if not self._is_sent:
            self._send(Undecided(need, frames.site_of(sys._getframe()), by, source))
            self.send()
        pytest.skip("a dry run cannot go on from here", allow_module_level=True)

    def send(self) -> None:
        with self._lock:
            if not self._is_sent:
                self._is_sent = True
                self._send(self._packed())

    def _packed(self) -> Trace:
        templates: dict[Call, int] = {}
        groups: dict[Group, int] = {}
        peers: dict[int | None, int] = {}
        calls: dict[int, tuple[int, ...]] = {}
        entries: list[tuple[int, ...]] = []
        nothing = (int(Mark.NOTHING),)
        for position in range(self.length):
            kind, value = self._entries.get(position, (Mark.NOTHING, 0))
            if kind == Entry.ISSUED and value not in calls:
                call = self._calls[value]
                calls[value] = nothing
                if call.group is not None:  # Or it is on a fake group of the test's own.
                    calls[value] = (
                        int(Mark.CALL),
                        _index(templates, call.on_any_group()),
                        _index(groups, call.group),
                        _index(peers, call.peer),
                    )
            elif kind == Entry.REFUSED:
                entries[value] = nothing
            is_ours = kind >= Mark.CALL
            entries.append(
                calls[value] if kind == Entry.ISSUED else (int(kind), value) if is_ours else nothing
            )
        return Trace(
            _pickled(Program(tuple(templates), tuple(entries))),
            tuple(groups),
            tuple(peers),
            _pickled(tuple(self._new_groups)),
            tuple(self._new_group_runs),
        )


def _index(known: dict[_Key, int], key: _Key) -> int:
    return known.setdefault(key, len(known))


def _pickled(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
