"""Notes which files each process reads, and keeps stale bytecode from being run."""

from __future__ import annotations

import contextlib
import enum
import importlib.util
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from disttest._platform import descriptors
from disttest._platform.imports import lookup
from disttest._platform.ownership import Owner

# Python and pytest trust bytecode if the source has the same size, and the same time in seconds.
_DOUBTFUL_NS = 2 * 10**9
# The finder sees the modules, and an install shows in site-packages itself.
_NOT_DATA = ("/__pycache__/", ".dist-info/", ".egg-info/")
_NOT_FILES = ("/proc/", "/sys/", "/dev/")


class Use(bytes, enum.Enum):
    """What a process has done with a file. A process that outlives the run *holds* it."""

    IMPORTED = b"i"
    READ = b"r"
    WRITTEN = b"w"
    HOLDS_MODULE = b"I"
    HOLDS_DATA = b"R"
    WRITTEN_AT_IMPORT = b"W"


class FileUses:
    """A file to which every process adds what it uses, and that the supervisor reads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "uses"
        self._read = 0

    def add(self, use: Use, file: str) -> None:
        descriptors.append_if_possible(self._path, use + os.fsencode(file) + b"\0")

    def take(self) -> Iterator[tuple[Use, str]]:
        """Those that have been added since the last call."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\0")[0]
            self._read += len(whole) + bool(whole)
            for entry in dict.fromkeys(filter(None, whole.split(b"\0"))):
                yield Use(entry[:1]), os.fsdecode(entry[1:])

    def begin_run(self) -> int:
        """Returns the time, for comparison with those of files."""
        (self.folder / "began").write_text(str(now := time.time_ns()))
        return now

    def run_began_ns(self) -> int:
        return int((self.folder / "began").read_text())


class FileRecorder:
    """A finder that finds nothing of its own, and an audit hook. Every process inherits it."""

    def __init__(self, uses: FileUses) -> None:
        self._uses = uses
        self._own_folder = os.path.join(uses.folder, "")
        self._began_ns = time.time_ns()
        self._is_in_run = False
        self._noted: set[tuple[Use, str]] = set()

    def install(self) -> None:
        """For a server or a zygote, once it has imported torch."""
        from disttest._torch.hook import hide_from_compiler

        hide_from_compiler(FileRecorder._audit.__code__)
        sys.addaudithook(self._audit)
        self.put_first()

    def put_first(self) -> None:
        """pytest puts its own finder first when it starts."""
        lookup.put_first(self)

    def begin_run(self) -> None:
        """For a new controller or rank."""
        self._began_ns, self._is_in_run, self._noted = self._uses.run_began_ns(), True, set()
        self.put_first()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = lookup.find_after(self, name, path) if target is None else None
        if spec is None or spec.origin is None:
            return spec
        owner = lookup.owner_of_spec(spec)
        if owner is Owner.USER:
            # A change to the source since the run began will start another run.
            remove_doubtful_bytecode(spec.origin, unless_after_ns=self._began_ns)
        if owner is Owner.USER or not (self._is_in_run or owner in (None, Owner.PYTHON)):
            self._note(Use.IMPORTED if self._is_in_run else Use.HOLDS_MODULE, spec.origin)
        return spec

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & os.O_ACCMODE:
            self._note(Use.READ if self._is_in_run else Use.HOLDS_DATA, arguments[0])
        elif event in ("open", "os.rename"):
            path = arguments[0 if event == "open" else 1]
            self._note(Use.WRITTEN if self._is_in_run else Use.WRITTEN_AT_IMPORT, path)

    def _note(self, use: Use, path: Any) -> None:
        # It may be a descriptor, and the current folder may be gone.
        with contextlib.suppress(TypeError, OSError):
            file = os.path.abspath(os.fsdecode(path))
            is_data = use not in (Use.IMPORTED, Use.HOLDS_MODULE)
            if file.startswith((self._own_folder, *_NOT_FILES)) or (use, file) in self._noted:
                return
            if not (is_data and any(map(file.__contains__, _NOT_DATA))):
                self._noted.add((use, file))
                self._uses.add(use, file)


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
