"""The slow imports that ranks have made themselves, and that later ranks should inherit."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from disttest._platform import descriptors
from disttest._protocol.imports import LibraryImport


class PendingImports:
    """A file of the run's, so that the list survives ranks that are killed in a deadlock."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "slow-imports"
        self._read = 0

    def add(self, order: LibraryImport) -> None:
        line = json.dumps([order.module, order.changes, order.search_path]) + "\n"
        descriptors.append_if_possible(self._path, line.encode())

    def take(self) -> list[LibraryImport]:
        """Those that have been added since the last call."""
        orders = []
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._read += len(line)
                    with contextlib.suppress(ValueError):  # The disk was full.
                        module, changes, search_path = json.loads(line)
                        orders.append(LibraryImport(module, changes, tuple(search_path)))
        return orders
