"""The events by which a rank reports its uses of files, and the signals that order them."""

from __future__ import annotations

import enum
import os
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from disttest._trace.calls import Site


class Moment(NamedTuple):
    """When a rank did something."""

    host: str
    """Equal for ranks that have the same clock and the same files."""
    position: int
    """The length of the rank's journal at the end."""
    began: int
    ended: int
    """In nanoseconds of the monotonic clock."""
    in_flight: tuple[int, ...] = ()
    """The positions of the asynchronous calls that the rank had yet to wait for."""


class Action(enum.Enum):
    """What a rank does with a path. The value is the verb for reports."""

    READ = "reads"
    LIST = "lists"
    GLOB = "looks for"
    """The path is a pattern. The folders that it lists are operations of their own."""
    ASSERT = "checks for"
    """A look for it in an assertion."""
    GUARD = "decides by a look at"
    """A look, as in `if not exists(path): mkdir(path)`, whose answer must still hold after it."""
    FIND = "finds"
    """Any other look, which showed that it exists."""
    POLL = "waits for"
    """A look, a read or a listing in a loop that waits."""
    LOCK = "locks"
    CREATE = "makes"
    """It exists afterwards, as after mkdir or touch."""
    WRITE = "writes"
    """It is opened to replace its bytes. Those that follow at once are part of this."""
    FLUSH = "is still writing"
    """More of them reach the file, after a call or another event."""
    CLOSE = "closes"
    APPEND = "appends to"
    """It is opened to add bytes, or to change some."""
    RENAME = "replaces"
    REMOVE = "removes"
    """With all that is in it."""


CHANGES = frozenset(
    {Action.CREATE, Action.WRITE, Action.FLUSH, Action.APPEND, Action.RENAME, Action.REMOVE}
)


class FileOperation(NamedTuple):
    """One thing that a rank did with a path."""

    when: Moment
    action: Action
    path: str
    """Absolute."""
    site: Site | None
    source: str | None = None
    """The old path, in a rename."""
    digest: Hashable = None
    """Of the bytes, in a close or a rename. None if they were not all seen."""
    is_new: bool = False
    """It brought the path into being."""
    has_failed: bool = False
    needs_no_folder: bool = False
    """It makes the folders that are missing, or copes with a path that is."""
    takes_all: bool = False
    """It is a glob or a listing whose caller goes through what it finds."""
    only_signals: bool = False
    """It is part of a lock, so it may order other operations but conflicts with none."""
    beside_rpc: bool = False

    @property
    def removed(self) -> str | None:
        return self.path if self.action is Action.REMOVE else self.source

    def gives(self) -> Iterator[Hashable]:
        """The keys under which another rank can learn that this has happened."""
        if self.action in CHANGES and not self.has_failed:
            for path in filter(None, (self.path, self.source)):
                yield from (("changed", path), ("changed in", os.path.dirname(path)))
            if self.removed:
                yield "removed", self.removed

    def takes(self) -> Iterator[Hashable]:
        if self.action is Action.POLL:
            yield "changed in", self.path
            yield from (("changed", each) for each in (self.path, *folders_of(self.path)))
        elif self.action is Action.CREATE and self.is_new:
            yield "removed", self.path  # It may be a lock, which that released.

    @property
    def is_poll(self) -> bool:
        return self.action is Action.POLL


class Signal(NamedTuple):
    """A use of a store's keys, or a rendezvous. Whoever takes a key is after those who gave it."""

    when: Moment
    keys: tuple[str, ...]
    is_giving: bool
    is_taking: bool

    def gives(self) -> Iterator[Hashable]:
        return iter(self.keys if self.is_giving else ())

    def takes(self) -> Iterator[Hashable]:
        return iter(self.keys if self.is_taking else ())

    @property
    def is_poll(self) -> bool:
        """A poll is reported once, and stands for its repeats until an event that is no poll."""
        return not self.is_giving


class Mark(Signal):
    """A signal with no keys, whose place in the order of the ranks a feature wants to know."""


def folders_of(path: str) -> Iterator[str]:
    """All that it is in, innermost first, but for the root."""
    while path := path.rpartition(os.sep)[0]:
        yield path
