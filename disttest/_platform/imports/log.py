"""The file in which ranks and zygotes tell the controller of imports. It outlives a killed rank."""

from __future__ import annotations

import contextlib
import os
import pickle
from pathlib import Path
from typing import NamedTuple

from disttest._platform import descriptors
from disttest._protocol.imports import LibraryImport


class SlowImport(NamedTuple):
    """An import that a rank has made itself, and that its successors should inherit."""

    rank: int | None
    order: LibraryImport


class Refusal(NamedTuple):
    """A module that each rank must import for itself."""

    module: str
    reason: str
    """It goes on from the module's name, such as "starts a thread"."""
    was_given: bool
    """A rank has got it all the same, so what that rank has done since does not count."""


class ImportLog:
    """One process's view of the file."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "imports"
        self._read = 0

    def add(self, entry: SlowImport | Refusal) -> None:
        descriptors.append_if_possible(self._path, pickle.dumps(entry))

    def take(self) -> list[SlowImport | Refusal]:
        """Those that have been added since the last call."""
        entries = []
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            if os.stat(self._path).st_size > self._read:
                with self._path.open("rb") as file:
                    file.seek(self._read)
                    while True:
                        entries.append(pickle.load(file))
                        self._read = file.tell()
        return entries
