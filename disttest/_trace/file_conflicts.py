"""Which file operations of two ranks must not come in either order."""

from __future__ import annotations

import bisect
import collections
import enum
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from disttest._trace.calls import Site
from disttest._trace.files import Action, FileOperation, folders_of
from disttest._trace.order import Event

_NEED_THE_PATH = (Action.READ, Action.LIST, Action.ASSERT)
_MAKE_IT = (Action.CREATE, Action.WRITE, Action.APPEND, Action.RENAME)
_USES = (*_NEED_THE_PATH, Action.GLOB, Action.GUARD, *_MAKE_IT)
_SHOW_THAT_IT_EXISTS = (Action.FIND, *_MAKE_IT)
# Of one rank's operations that are unordered with a use, so many are compared with it.
_MOST_COMPARED = 8
_EMPTY = (0, 0)  # A size and a checksum.


class Hazard(enum.Enum):
    """What may go wrong with a use of a path."""

    MISSING = enum.auto()
    """It, or a folder that it is in, may not have been made yet."""
    REMOVED = enum.auto()
    CHANGING = enum.auto()
    """Its bytes are being changed."""
    OTHER_BYTES = enum.auto()
    """Two ranks give it different ones."""
    UNKNOWN_BYTES = enum.auto()
    """They may or may not be different."""
    LEFT_OUT = enum.auto()
    """A glob or a listing has missed a file that is like one which it found."""


class FileRace(NamedTuple):
    """One rank's use of a path, and another's change, that nothing orders."""

    hazard: Hazard
    rank: int
    use: FileOperation
    other_rank: int
    change: FileOperation


class _Role(enum.Enum):
    """What an operation is to a path."""

    MAKES = enum.auto()
    REMOVES = enum.auto()
    REPLACES = enum.auto()
    WRITES = enum.auto()
    APPENDS = enum.auto()
    SHOWS = enum.auto()
    """It shows that the path exists."""
    BEGINS = enum.auto()
    """It writes a new file, or renames one into place. The key is its line, and no path."""


_Entry = tuple[Event, FileOperation]
_Key = tuple[_Role, Hashable]


class _Globs:
    """The globs and listings whose ranks went on to read what they found."""

    def __init__(self) -> None:
        self.first_read: dict[Event, str] = {}
        self.lines: set[tuple[int, Site | None]] = set()
        """Of each rank's globs."""
        self.paths_read: set[tuple[int, str]] = set()
        self._last: dict[int, _Entry] = {}

    def note(self, event: Event, operation: FileOperation) -> None:
        last = self._last.get(event.rank)
        if operation.takes_all:
            # Of a walk's listings, the first is the one that may miss a rank's folder.
            if not (last and _descends(last, (event, operation))):
                self._last[event.rank] = event, operation
            self.lines.add((event.rank, operation.site))
        elif operation.action is Action.READ:
            self.paths_read.add((event.rank, operation.path))
            # A glob may be lazy, so after a call it may have listed its folder later.
            if last and last[0].point[0] == event.point[0] and _matches(operation, last[1]):
                self.first_read[last[0]] = operation.path
                del self._last[event.rank]  # A data set's further reads need no matching.


class Conflicts:
    """An index of some file operations by path."""

    def __init__(self, events: Iterable[Event], work_out_order: Callable[[], None]) -> None:
        """`work_out_order` is called before each look at the reach of events."""
        self._work_out_order = work_out_order
        self._index: dict[_Key, dict[int, list[_Entry]]] = collections.defaultdict(dict)
        self._globs = _Globs()
        self._digests: dict[Event, Hashable] = {}
        self._locked: set[str] = set()
        open_files: dict[tuple[int, str], _Entry] = {}
        emptied: dict[object, Event] = {}
        for event in sorted(events, key=lambda each: each.point):
            if not isinstance(operation := event.what, FileOperation):
                continue
            action, path = operation.action, operation.path
            if action is Action.LOCK:
                self._locked.add(path)
            elif action is Action.WRITE and not operation.has_failed:
                open_files[event.rank, path] = event, operation
            elif action is Action.CLOSE and (event.rank, path) in open_files:
                opened, write = open_files.pop((event.rank, path))
                self._digests[opened] = operation.digest
                # numpy.savetxt empties the file, and then opens it again to write.
                key = event.rank, path, write.site, write.when.position
                if first := emptied.pop(key, None):
                    self._digests[first] = operation.digest
                if operation.digest == _EMPTY:
                    emptied[key] = opened
            elif action is Action.RENAME:
                self._digests[event] = operation.digest
            self._globs.note(event, operation)
            for role in _roles(operation):
                self._index[role].setdefault(event.rank, []).append((event, operation))

    def races_of(self, event: Event) -> Iterator[FileRace]:
        """Those in which that event is the use."""
        use = event.what
        if isinstance(use, FileOperation) and use.action in _USES and not use.only_signals:
            own = () if use.action is Action.GLOB else self._hazards(event, use)
            for hazard, (other, change) in (*own, *self._hazards_to_glob(event, use)):
                yield FileRace(hazard, event.rank, use, other.rank, change)

    def _hazards(self, event: Event, use: FileOperation) -> Iterator[tuple[Hazard, _Entry]]:
        folders = [] if use.action is Action.GUARD else list(folders_of(use.path))
        is_free = use.path not in self._locked
        if is_free:
            yield from self._hazards_to_bytes(event, use)
        for path in [use.path] * (is_free and use.action is not Action.CREATE) + folders:
            for removal in self._unordered(event, _Role.REMOVES, path):
                yield Hazard.REMOVED, removal
        needed = [use.path] * (is_free and use.action in (*_NEED_THE_PATH, Action.GUARD))
        for path in () if use.needs_no_folder else needed + folders:
            for making in self._unordered(event, _Role.MAKES, path):
                if not self._knows_of(event, path, making[1]):
                    yield Hazard.MISSING, making

    def _hazards_to_bytes(
        self, event: Event, use: FileOperation
    ) -> Iterator[tuple[Hazard, _Entry]]:
        if use.action in (Action.READ, Action.WRITE):
            for other in self._unordered(event, _Role.APPENDS, use.path):
                yield Hazard.CHANGING, other
        if use.action is Action.READ:
            for other in self._unordered(event, _Role.WRITES, use.path):
                yield Hazard.CHANGING, other
        # A file that is still open has no digest yet.
        for other in self._unordered(event, _Role.REPLACES, use.path) * (event in self._digests):
            digests = self._digests[event], self._digests.get(other[0], self._digests[event])
            if None in digests:
                yield Hazard.UNKNOWN_BYTES, other
            elif digests[0] != digests[1]:
                yield Hazard.OTHER_BYTES, other

    def _hazards_to_glob(self, event: Event, use: FileOperation) -> Iterator[tuple[Hazard, _Entry]]:
        """One rank merges the files that all write at one line, and may be too early for some."""
        globs = self._globs
        if (read := globs.first_read.get(event)) is None:
            return
        makers = self._index.get((_Role.MAKES, read), {})
        for site in {making.site for entries in makers.values() for _, making in entries}:
            for other, change in self._unordered(event, _Role.BEGINS, site):
                # Ranks that run the same glob may each pick their own files from it.
                is_merge = (other.rank, use.site) not in globs.lines
                if change.action is Action.RENAME:  # A reader alone may want just the latest.
                    is_missed = event.rank in self._index[_Role.BEGINS, site]
                else:  # If it was read, that is a race of its own.
                    is_missed = (event.rank, change.path) not in globs.paths_read
                # The program's own filter of a listing is not known.
                is_alike = use.action is Action.GLOB or _stem(change.path) == _stem(read)
                if is_merge and is_missed and is_alike and _matches(change, use):
                    yield Hazard.LEFT_OUT, (other, change)

    def _knows_of(self, use: Event, path: str, making: FileOperation) -> bool:
        """Whether a rank has seen the path, or made it too, before the use."""
        for rank, entries in self._index.get((_Role.SHOWS, path), {}).items():
            count = _count_before(entries, use)
            # A rename never shows half a file, so a rank that had one before still has one.
            is_whole = rank == use.rank and making.action is Action.RENAME
            if count and (is_whole or entries[count - 1][1].when.ended >= making.when.began):
                return True
        return False

    def _unordered(self, use: Event, role: _Role, key: Hashable) -> list[_Entry]:
        found: list[_Entry] = []
        for rank, entries in self._index.get((role, key), {}).items():
            if rank != use.rank and entries[0][1].when.host == use.what.when.host:
                self._work_out_order()
                start = _count_before(entries, use)
                later = entries[start : start + _MOST_COMPARED]
                found += (each for each in later if not use.precedes(each[0]))
        return found


def _matches(operation: FileOperation, glob: FileOperation) -> bool:
    if glob.action is Action.LIST:
        return glob.path in folders_of(operation.path)
    # PurePath.match would take `**` for a single folder.
    start, recurses, end = glob.path.rpartition("/**/")
    path = PurePath(operation.path)
    return path.match(end) and (
        not recurses or any(each.match(start or "/") for each in path.parents)
    )


def _descends(outer: _Entry, inner: _Entry) -> bool:
    """Whether one line lists a folder and then, with no call between, a folder in it."""
    (event, listing), (later, other) = outer, inner
    is_one_walk = (event.point[0], listing.site) == (later.point[0], other.site)
    return is_one_walk and listing.action is Action.LIST and _matches(other, listing)


def _stem(path: str) -> str:
    """What the paths of all ranks have in common."""
    return re.sub(r"\d+", "0", path)


def _count_before(entries: Sequence[_Entry], use: Event) -> int:
    return bisect.bisect(entries, False, key=lambda each: not _is_before(each[0], use))


def _is_before(event: Event, use: Event) -> bool:
    return event is not use and event.precedes(use)


def _roles(operation: FileOperation) -> Iterator[_Key]:
    action, path = operation.action, operation.path
    if action in _SHOW_THAT_IT_EXISTS and not operation.has_failed:
        yield from ((_Role.SHOWS, each) for each in (path, *folders_of(path)))
    if operation.only_signals:
        return
    if operation.removed:  # Even if there was nothing to remove, as in another run there may be.
        yield _Role.REMOVES, operation.removed
    if operation.has_failed:
        return
    if operation.is_new or action is Action.RENAME:
        yield _Role.MAKES, path
    if (operation.is_new and action in (Action.WRITE, Action.APPEND)) or action is Action.RENAME:
        yield _Role.BEGINS, operation.site
    if action in (Action.WRITE, Action.RENAME):
        yield _Role.REPLACES, path
    if action in (Action.WRITE, Action.FLUSH):
        yield _Role.WRITES, path
    if action is Action.APPEND:
        yield _Role.APPENDS, path
