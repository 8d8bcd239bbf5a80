"""The state in which some changes leave a folder, and the making of such a folder."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from time import monotonic_ns, sleep, time_ns  # By name, or a test's mock would get the call.
from typing import NamedTuple

from disttest._resume.changes import Change, Kind, Store

_CHUNK = 1 << 20


class _Entry(NamedTuple):
    """A folder, a file or a symbolic link."""

    last: Change
    """Its last change, since some programs resume from the newest."""
    contents: tuple[Change, ...] | None = None
    """For a file, the changes that give it its bytes."""
    target: str | None = None


class FolderState:
    """What is in the folder after those changes, made in the order of their times."""

    def __init__(self, changes: Iterable[Change]) -> None:
        self._entries: dict[str, _Entry] = {}
        for change in sorted(changes, key=lambda each: each.time):
            self._apply(change)

    @property
    def key(self) -> Hashable:
        """A value that is equal for states with the same names and the same bytes."""
        return frozenset((path, *entry[1:]) for path, entry in self._entries.items())

    def write(self, store: Store, folder: Path) -> None:
        folder.mkdir()
        by_time = sorted(self._entries.items(), key=lambda each: each[1].last.time)
        for name, entry in by_time:
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if entry.target is not None:
                path.symlink_to(entry.target)
            elif entry.contents is None:
                path.mkdir(exist_ok=True)
            else:
                _write_file(path, entry.contents, store)
        _set_times((folder / name, entry.last) for name, entry in by_time)

    def first_difference(self, store: Store, real: Path) -> str | None:
        """A path at which the real folder is not in this state."""
        found = {str(path.relative_to(real)) for path in real.rglob("*")}
        for name in sorted(found | self._entries.keys()):
            path, entry = real / name, self._entries.get(name)
            if entry is None and path.is_dir() and not path.is_symlink():
                continue  # What is in it tells more.
            if entry is None or name not in found:
                return name
            if entry.contents is not None:
                _write_file(expected := store.folder / "expected", entry.contents, store)
                filecmp.clear_cache()
                is_same = filecmp.cmp(expected, path, shallow=False)
                if len({each.rank for each in entry.contents if each.kind is Kind.APPEND}) > 1:
                    # The ranks' lines of a log may have come in another order.
                    is_same = expected.stat().st_size == path.stat().st_size
                expected.unlink()
                if not is_same:
                    return name
        return None

    def _apply(self, change: Change) -> None:
        entries, path = self._entries, change.path
        old = entries.get(path)
        contents = (old and old.contents) or ()
        match change.kind:
            case Kind.MAKE_FOLDER:
                self._add(path, old or _Entry(change), change)
            case Kind.CREATE:
                self._add(path, old or _Entry(change, ()), change)
            case Kind.RESIZE if not change.size:
                self._add(path, _Entry(change, ()), change)
            case Kind.RESIZE | Kind.WRITE | Kind.APPEND:
                self._add(path, _Entry(change, (*contents, change)), change)
            case Kind.SYMLINK:
                self._add(path, _Entry(change, target=change.source), change)
            case Kind.HARD_LINK if change.source in entries:
                self._add(path, entries[change.source], change)
            case Kind.REMOVE:
                self._take(path, change)
            case Kind.RENAME if moved := self._take(change.source, change):
                self._take(path, change)
                self._add(path, moved[""], change)
                entries.update((path + rest, entry) for rest, entry in moved.items())

    def _add(self, path: str, entry: _Entry, change: Change) -> None:
        """A rank that has found a folder there would have made it otherwise."""
        if path not in self._entries and (parent := os.path.dirname(path)):
            self._add(parent, _Entry(change), change)
        self._entries[path] = entry

    def _take(self, path: str, change: Change) -> dict[str, _Entry]:
        """Removes it with all that is in it, and returns those by the rest of their paths."""
        inside = [name for name in self._entries if f"{name}/".startswith(f"{path}/")]
        if inside and (parent := os.path.dirname(path)):
            self._entries[parent] = _Entry(change)
        return {name.removeprefix(path): self._entries.pop(name) for name in inside}


def _set_times(entries: Iterable[tuple[Path, Change]]) -> None:
    """A ctime cannot be set, so that of a later step waits for the file system's clock to move."""
    boot, steps, earlier, latest = time_ns() - monotonic_ns(), 0, 0, 0
    for path, change in entries:
        if change.steps > steps:
            steps, earlier = change.steps, latest
        while True:
            os.utime(path, ns=(boot + change.time,) * 2, follow_symlinks=False)
            if (latest := path.lstat().st_ctime_ns) != earlier:
                break
            sleep(0.001)


def _write_file(path: Path, contents: Iterable[Change], store: Store) -> None:
    with path.open("wb") as file:
        for change in contents:
            if change.kind is Kind.RESIZE:
                file.truncate(change.size)
                continue
            file.seek(*(0, os.SEEK_END) if change.kind is Kind.APPEND else (change.offset,))
            with store.data(change.rank).open("rb") as data:
                data.seek(change.kept_at)
                for done in range(0, change.size, _CHUNK):
                    file.write(data.read(min(_CHUNK, change.size - done)))
