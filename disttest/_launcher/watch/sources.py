"""Notes which of the user's files are imported, and keeps stale bytecode from being run."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import time
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

from disttest._platform import descriptors
from disttest._platform.imports import lookup
from disttest._platform.ownership import Owner

# Python and pytest trust bytecode if the source has the same size, and the same time in seconds.
_DOUBTFUL_NS = 2 * 10**9


class SourceFinder:
    """A finder that finds nothing of its own. Every process of a run inherits it."""

    def __init__(self) -> None:
        self.seen: list[str] = []
        self._list: Path | None = None
        self._began_ns = time.time_ns()

    def begin_run(self, source_list: Path, began_ns: int) -> None:
        self._list, self._began_ns = source_list, began_ns
        lookup.put_first(self)  # pytest has put its own finder first since.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = lookup.find_after(self, name, path) if target is None else None
        if spec is None or spec.origin is None:
            return spec
        if lookup.owner_of_spec(spec) is Owner.USER:
            # A change to the source since the run began will start another run.
            remove_doubtful_bytecode(spec.origin, unless_after_ns=self._began_ns)
            self._note(spec.origin)
        return spec

    def _note(self, file: str) -> None:
        if self._list is None:
            self.seen.append(file)
            return
        with contextlib.suppress(OSError):  # The current folder may be gone.
            descriptors.append_if_possible(self._list, os.fsencode(os.path.abspath(file)) + b"\0")


def remove_doubtful_bytecode(source: str, unless_after_ns: int | None = None) -> None:
    """That of Python and that of pytest, unless it was written well after the last change."""
    if not source.endswith(".py"):
        return
    with contextlib.suppress(OSError, NotImplementedError):
        folder, name = os.path.split(importlib.util.cache_from_source(source))
        trusted_from = os.stat(source).st_ctime_ns + _DOUBTFUL_NS
        trusted_from = min(trusted_from, unless_after_ns or trusted_from)
        for each in os.listdir(folder):
            path = os.path.join(folder, each)
            if each.startswith(name.removesuffix(".pyc")):
                with contextlib.suppress(OSError):
                    if os.stat(path).st_mtime_ns < trusted_from:
                        os.unlink(path)
