"""What the supervisor, the server and a run's controller say to each other."""

from __future__ import annotations

import dataclasses
import signal
from pathlib import Path

from disttest._platform.scratch import Scratch
from disttest._protocol.imports import LibraryImport

START_OVER_SIGNAL = signal.SIGRTMIN + 8
"""Makes a controller stop, and print no verdict."""


@dataclasses.dataclass(frozen=True)
class Started:
    """The server's word that it is ready for runs."""

    scratch: Path
    test_paths: tuple[Path, ...]
    root: Path
    """pytest's rootdir."""


@dataclasses.dataclass(frozen=True)
class Holding:
    """The server's word that it has read these files, and will not read them again."""

    files: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Run:
    """The order to fork a controller. Its channel to the supervisor comes as a descriptor."""

    failed: frozenset[str]
    """The node ids of the tests that go first."""
    began_ns: int


@dataclasses.dataclass(frozen=True)
class SendSignal:
    """The order to send a signal to the controller."""

    number: int


@dataclasses.dataclass(frozen=True)
class Ended:
    """The server's word that no process of the run is left."""

    exit_code: int


@dataclasses.dataclass(frozen=True)
class HoldImports:
    """The order to have these imported for later runs, and those packages no longer."""

    libraries: tuple[LibraryImport, ...]
    dropped: frozenset[str]


@dataclasses.dataclass(frozen=True)
class CaseOutcome:
    """A controller's word on one test."""

    nodeid: str
    has_failed: bool


@dataclasses.dataclass(frozen=True)
class RunResult:
    """A controller's last word."""

    exit_code: int
    libraries: tuple[LibraryImport, ...]
    unused: frozenset[str]
    """The packages that were held for the run, and that none of its processes imported."""
    unsuited: tuple[str, ...]
    """Why the run is void, each as a sentence about a package that was held for it."""


def run_scratch(server: Scratch) -> Scratch:
    """The temporary folder of a run. It is in the server's, so a killed run leaves nothing."""
    return Scratch(server.root / server.root.name.replace("disttest", "run"))


def source_list(scratch: Path) -> Path:
    """The file to which every process of a run adds the user's files that it imports."""
    return scratch / "sources"
