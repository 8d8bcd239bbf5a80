"""The changes that a rank makes to the test's folder, and the files in which they are kept."""

from __future__ import annotations

import enum
import pickle
from pathlib import Path
from typing import NamedTuple

from disttest._trace.calls import Site

OUTSIDE = "\0"
"""Begins a path outside the folder, from which something is about to be moved in."""


class Kind(enum.Enum):
    """What a change does."""

    MAKE_FOLDER = enum.auto()
    CREATE = enum.auto()
    """It makes an empty file, unless there is one."""
    RESIZE = enum.auto()
    """It makes the file too, if need be, as `open` does with mode w."""
    WRITE = enum.auto()
    APPEND = enum.auto()
    RENAME = enum.auto()
    REMOVE = enum.auto()
    SYMLINK = enum.auto()
    HARD_LINK = enum.auto()


class Change(NamedTuple):
    """One system call. A kill cannot come in the middle of it, unless it is a long write."""

    rank: int
    kind: Kind
    path: str
    """Relative to the folder."""
    site: Site | None
    time: int
    """In nanoseconds of the monotonic clock, from before the call."""
    steps: int
    """How many training steps the rank had done."""
    is_in_background: bool = False
    source: str = ""
    """The old path in a rename, or the target of a link."""
    offset: int = 0
    size: int = 0
    kept_at: int = 0
    """Where the bytes are in the rank's data file."""

    @property
    def has_bytes(self) -> bool:
        return self.kind in (Kind.WRITE, Kind.APPEND)


class Store(NamedTuple):
    """A folder with two files for each rank: its changes, and all the bytes that it wrote."""

    folder: Path

    def log(self, rank: int) -> Path:
        return self.folder / f"{rank}.changes"

    def data(self, rank: int) -> Path:
        return self.folder / f"{rank}.data"

    def changes(self, rank: int) -> list[Change]:
        found = []
        with self.log(rank).open("rb") as file:
            while file.peek():
                found.append(pickle.load(file))
        return found
