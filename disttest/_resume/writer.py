"""Keeps each change that a rank makes to the test's folder, with the bytes that it writes."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from io import FileIO
from os import getpid  # By name, or a test's mock would get the call.
from pathlib import Path
from typing import Any

from disttest._observer.files.log import FileLog
from disttest._resume.changes import OUTSIDE, Change, Kind, Store
from disttest._resume.threads import Threads, is_in_background
from disttest._trace.files import Moment

_CHUNK = 1 << 24


class Writer:
    """The writer of a rank's files in the store."""

    def __init__(
        self, rank: int, folder: Path, store: Store, log: FileLog, steps: Callable[[], int]
    ) -> None:
        self.log, self.threads = log, Threads(steps)
        self._rank, self._store, self._steps = rank, store, steps
        self._root, self._pid = os.path.realpath(folder) + os.sep, getpid()
        self._changes, self._data = store.log(rank).open("wb"), store.data(rank).open("wb")
        self._lock = threading.RLock()
        self._latest = log.moment()

    def inside(self, real: str) -> str | None:
        """The relative path, if it is in the folder."""
        is_own = real.startswith(self._root) and getpid() == self._pid
        return real.removeprefix(self._root) if is_own and not real.endswith(" (deleted)") else None

    def note(self, when: Moment, kind: Kind, path: str, data: Any = b"", **details: Any) -> None:
        """`when` is from before the call, since a peer may see the change before that returns."""
        with self._lock:
            details = {"size": len(data), "kept_at": self._data.tell()} | details
            self._latest = max(self._latest, when, key=lambda each: each.ended)
            facts = self.threads.site(), self._latest.ended, self._steps(), is_in_background()
            self._data.write(data)
            self._data.flush()
            self._changes.write(pickle.dumps(Change(self._rank, kind, path, *facts, **details)))
            self._changes.flush()
            self.log.mark(self._latest)

    def note_contents(self, when: Moment, real: str, path: str, start: int = 0) -> None:
        """For bytes that native code has written, from first to last."""
        with contextlib.suppress(FileNotFoundError), FileIO(real) as file:
            file.seek(start)
            while data := file.read(_CHUNK):
                self.note(when, Kind.WRITE, path, data, offset=file.tell() - len(data))

    def note_arrival(self, when: Moment, path: str) -> None:
        """For what was made elsewhere, and has been moved in."""
        top, source = Path(self._root, path), f"{OUTSIDE}{self._rank}-{when.ended}"
        for each in (top, *top.rglob("*")):
            name = os.path.normpath(os.path.join(source, each.relative_to(top)))
            self.note(when, Kind.MAKE_FOLDER if each.is_dir() else Kind.RESIZE, name)
            if each.is_file():
                self.note_contents(when, str(each), name)
        self.note(when, Kind.RENAME, path, source=source)

    def note_safetensors(self, when: Moment, real: str, path: str) -> None:
        """Newer versions give a temporary file its whole size, fill it, and rename it."""
        written, size = path, 0
        if self._safetensors_renames:
            name = f".tmp{zlib.crc32(os.fsencode(path)) % 1000:03}r{self._rank:02}"
            written, size = os.path.join(os.path.dirname(path), name), os.path.getsize(real)
        self.note(when, Kind.RESIZE, written, size=size)
        self.note_contents(when, real, written)
        if written != path:
            self.note(when, Kind.RENAME, path, source=written)

    @contextlib.contextmanager
    def alone_with(self, path: str) -> Iterator[None]:
        """Ranks may all save the same file, and none must empty it while another reads it back."""
        with FileIO(self._store.folder / f"{zlib.crc32(os.fsencode(path))}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @functools.cached_property
    def _safetensors_renames(self) -> bool:
        with FileIO(probe := self._store.folder / f"{self._rank}.probe", "w") as old:
            sys.modules["safetensors"].serialize_file({}, str(probe))
            return not os.fstat(old.fileno()).st_nlink
