"""Keeps a rank's calls in its own memory, and packs them for the controller at the end."""

from __future__ import annotations

import array
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NoReturn, TypeVar

import pytest

from disttest._dry_run.messages import Limitation, NewGroup, Program, Trace, Undecided
from disttest._platform import frames
from disttest._protocol import events
from disttest._trace.calls import Call, Family, Group
from disttest._trace.journal import Entry, Journal, encode

__tracebackhide__ = True

_Key = TypeVar("_Key", bound=Hashable)


class LocalJournal(Journal):
    """The journal of a rank that runs alone. It is sent whole, at the end."""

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

    def loosen(self, position: int) -> None:
        """Says of the wait at that position that the rank may be able to go on without the call."""
        self._entries[position] = (Entry.MAY_WAIT, self._entries[position][1])

    def note_new_group(self, listed: tuple[int, ...], world: int, caller: FrameType | None) -> None:
        """A large mesh has thousands, and the same on every rank, so they are kept apart."""
        if (key := tuple(frames.chain_key(caller))) not in self._new_group_lines:
            chain = frames.chain(frames.places_of(caller))
            site = frames.site_in(chain)
            codes = [each.f_code for each in frames.outward(caller)]  # The key holds their ids.
            call = Call("new_group", Family.NEW_GROUP, None, site, chain=chain)
            self._new_group_lines[key] = call, codes
        with self._lock:
            if self._entries.get(self.length - 1, (None,))[0] != Entry.NEW_GROUPS:
                self.append(Entry.NEW_GROUPS, len(self._new_group_runs))
                self._new_group_runs.append(0)
            self._new_group_runs[-1] += 1
            self._new_groups.append(NewGroup(self._new_group_lines[key][0], listed, world))

    def give_up(self, limitation: Limitation, by: str = "", source: Call | None = None) -> NoReturn:
        """Leaves the test. Whatever the rank does from here on counts for nothing."""
        if not self._is_sent:
            self._send(Undecided(limitation, frames.site_of(sys._getframe()), by, source))
            self.send()
        pytest.skip("a dry run cannot go on from here", allow_module_level=True)

    def send(self) -> None:
        with self._lock:
            if not self._is_sent:
                self._is_sent = True
                self._send(self._packed())

    def _packed(self) -> Trace:
        groups: dict[Group | None, int] = {}
        peers: dict[int | None, int] = {}
        # Another thread may have taken a position, and not yet filled it.
        entries = [self._entries.get(at, (Entry.BATCH, 0)) for at in range(self.length)]
        numbers = dict.fromkeys(value for kind, value in entries if kind == Entry.ISSUED)
        calls = {
            number: (call.on_any_group(), _index(groups, call.group), _index(peers, call.peer))
            for number, call in zip(numbers, map(self._calls.__getitem__, numbers), strict=True)
        }
        return Trace(
            _pickled(Program(array.array("q", itertools.starmap(encode, entries)), calls)),
            tuple(groups),
            tuple(peers),
            _pickled(tuple(self._new_groups)),
            tuple(self._new_group_runs),
        )


def _index(known: dict[_Key, int], key: _Key) -> int:
    return known.setdefault(key, len(known))


def _pickled(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
