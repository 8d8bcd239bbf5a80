"""The files that a run depends on, and which of them have changed.

An event only says where to look. What counts is how a file differs from when it was last seen.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from disttest._launcher.watch import edits

PYTEST_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
_SETTINGS = (".toml", ".ini", ".cfg", ".yaml", ".yml", ".json")
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "disttest-report", "site-packages")
_SKIPPED_IF_HOLDING = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_LARGEST_COMPARED = 1 << 20


class Stamp(NamedTuple):
    """What changes when a file is written or replaced, or a package is installed in a folder."""

    changed_ns: int
    modified_ns: int
    size: int
    inode: int


def stamp_of(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return Stamp(0, hash(_installed_in(path)), 0, status.st_ino)
    except OSError:
        return None
    return Stamp(status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino)


def _installed_in(folder: str) -> frozenset[tuple[str, int]]:
    """A folder's own time would also change with its first __pycache__, as a package's does."""
    return frozenset(
        (each.name, each.stat(follow_symlinks=False).st_mtime_ns if "." in each.name else 0)
        for each in list(os.scandir(folder))
        if each.name != "__pycache__"
    )


class HeldFiles:
    """The files that the server has read once and for all."""

    def __init__(self) -> None:
        self._stamps: dict[str, dict[str, Stamp | None]] = collections.defaultdict(dict)
        self._spoiled: list[str] = []

    @property
    def folders(self) -> Collection[str]:
        return self._stamps.keys()

    def add(self, paths: Iterable[str], read_after_ns: int) -> None:
        for path in paths:
            stamp, real = stamp_of(path), os.path.realpath(path)
            folder = real if os.path.isdir(real) else os.path.dirname(real)
            if path not in self._stamps[folder]:
                self._stamps[folder][path] = stamp
                # A time that lies ahead is that of a file server with another clock.
                if stamp and read_after_ns <= stamp.changed_ns <= time.time_ns():
                    self._spoiled.append(path)

    def changed(self, folders: Iterable[str]) -> list[str]:
        stamps = (each for folder in folders for each in self._stamps.get(folder, {}).items())
        return self._spoiled + [path for path, stamp in stamps if _differs(stamp_of(path), stamp)]


def _differs(new: Stamp | None, old: Stamp | None) -> bool:
    """A new hard link, as Bazel's sandboxes and uv make, changes only the first of the four."""
    return new != old and (new is None or old is None or new[1:] != old[1:])


class _Seen(NamedTuple):
    stamp: Stamp
    digest: bytes | None
    source: bytes = b""
    """The last content of a Python file that could be parsed."""


class Change(NamedTuple):
    """A file that is not as it was."""

    path: str
    is_new: bool
    """It was not known before, and so may as well be something that the tests have made."""
    has_same_content: bool = False
    may_steer_imports: bool = False
    removed_imports: frozenset[str] = frozenset()

    @property
    def is_data(self) -> bool:
        return not self.path.endswith((".py", *EXTENSION_SUFFIXES))


class DataFiles:
    """The files, other than modules, that the tests or their libraries have read or looked for."""

    def __init__(self) -> None:
        self._stamps: dict[str, dict[str, Stamp | None]] = collections.defaultdict(dict)

    @property
    def folders(self) -> Collection[str]:
        return self._stamps.keys()

    def add(self, path: str, read_after_ns: int) -> list[Change]:
        """It may have changed between its reading and now."""
        folder = os.path.dirname(path)
        if path in self._stamps.get(folder, ()) or os.path.isdir(path) or not os.path.isdir(folder):
            return []
        self._stamps[folder][path] = stamp = stamp_of(path)
        is_recent = stamp and read_after_ns <= stamp.changed_ns <= time.time_ns()
        return [Change(path, is_new=False)] if is_recent else []

    def changes(self, folders: Iterable[str]) -> list[Change]:
        changes = []
        for stamps in filter(None, map(self._stamps.get, folders)):
            for path, old in stamps.items():
                if _differs(new := stamp_of(path), old):
                    stamps[path] = new
                    changes.append(Change(path, is_new=False))
        return changes


class ProjectFiles:
    """The Python files and settings in the folders of the tests, and of the code that they use."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, _Seen]] = {}
        self._trees: set[str] = set()
        self._others: set[str] = set()
        """Imported files with other endings, such as compiled modules."""

    @property
    def folders(self) -> Collection[str]:
        return self._seen.keys()

    def add_folder(self, folder: str, with_subfolders: bool = False) -> None:
        folder = os.path.realpath(folder)
        if with_subfolders and folder not in self._trees:
            self._trees.add(folder)
        elif folder in self._seen:
            return
        if folder in self._seen:
            for each in self._list(folder)[1]:
                self.add_folder(each, with_subfolders=True)
        else:
            self._look(folder)

    def add_source(self, path: str, read_after_ns: int) -> list[Change]:
        """It may have changed between its import and now."""
        folder = os.path.dirname(path := os.path.realpath(path))
        if path in self._seen.get(folder, ()):
            return []
        if not path.endswith(".py"):
            self._others.add(path)
        elif folder in self._seen:
            return []  # It is new, as the event that is on its way will show.
        self.add_folder(folder)
        if (stamp := stamp_of(path)) is not None:
            self._seen[folder].setdefault(path, _Seen(stamp, None))
        files = self._seen[folder].items()
        return [
            Change(each, is_new=True)
            for each, seen in files
            if seen.stamp.changed_ns >= read_after_ns and not each.endswith(_SETTINGS)
        ]

    def changes(self, folders: Iterable[str]) -> list[Change]:
        known = [folder for folder in folders if folder in self._seen]
        return [change for folder in known for change in self._look(folder)]

    def forget_lost_folders(self) -> None:
        """Those that may come back stay, so that they are watched again if they do."""
        for folder in [each for each, files in self._seen.items() if not files]:
            if not os.path.isdir(folder) and os.path.dirname(folder) not in self._seen:
                del self._seen[folder]
                self._trees.discard(folder)

    def _look(self, folder: str) -> list[Change]:
        before, now, changes = self._seen.get(folder, {}), {}, []
        files, subfolders = self._list(folder)
        for path in files:
            old = before.get(path)
            if (stamp := stamp_of(path)) is None:
                continue
            if old is not None and old.stamp == stamp:
                now[path] = old
                continue
            now[path] = new = _read(path, stamp)
            is_same = old is not None and new.digest is not None and old.digest == new.digest
            if old is None or not is_same or _differs(stamp, old.stamp):
                source = old.source if old else b""
                if (edit := edits.compare(source, new.source)) is None:
                    now[path], edit = new._replace(source=source), edits.Edit()
                changes.append(Change(path, old is None, is_same, *edit))
        for path in before.keys() - now.keys():
            edit = edits.compare(before[path].source, b"") or edits.Edit()
            changes.append(Change(path, False, False, *edit))
        self._seen[folder] = now
        for each in subfolders if folder in self._trees else ():
            if each not in self._trees:
                self._trees.add(each)
                changes += self._look(each)
        return changes

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        files, subfolders = [], []
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") and entry.name not in PYTEST_FILES:
                    continue  # Also the locks and backups of editors.
                if not entry.is_dir(follow_symlinks=False):
                    if entry.name.endswith((".py", *_SETTINGS)) or entry.path in self._others:
                        files.append(entry.path)
                elif folder in self._trees and not _is_skipped(entry):
                    subfolders.append(entry.path)
        return files, subfolders


def _is_skipped(folder: os.DirEntry[str]) -> bool:
    signs = (os.path.join(folder.path, name) for name in _SKIPPED_IF_HOLDING)
    return is_skipped_name(folder.name) or any(map(os.path.exists, signs))


def is_skipped_name(folder: str) -> bool:
    return folder.startswith(".") or folder in _SKIPPED_FOLDERS


def _read(path: str, stamp: Stamp) -> _Seen:
    if stamp.size <= _LARGEST_COMPARED and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            content = file.read()
            digest = hashlib.blake2b(content, digest_size=16).digest()
            return _Seen(stamp, digest, content if path.endswith(".py") else b"")
    return _Seen(stamp, None)
