"""What the supervisor, the server and a run's controller say to each other."""

from __future__ import annotations

import signal
from pathlib import Path

from disttest._frozen import frozen
from disttest._platform.scratch import Scratch
from disttest._protocol.imports import ImportPlan

START_OVER_SIGNAL = signal.SIGRTMIN + 8
"""Makes a controller stop, and print no verdict."""


@frozen
class Started:
    """The server's word that it is ready for runs."""

    held: tuple[str, ...]
    """The files that it has read, and will not read again."""
    test_paths: tuple[Path, ...]
    root: Path
    """pytest's rootdir."""


@frozen
class Run:
    """The order to fork a controller. Its channel to the supervisor comes as a descriptor."""

    failed: frozenset[str]
    """The node ids of the tests that go first."""
    plan: ImportPlan


@frozen
class SendSignal:
    """The order to send a signal to the controller."""

    number: int


@frozen
class Ended:
    """The server's word that no process of the run is left."""

    exit_code: int


@frozen
class CaseOutcome:
    """A controller's word on one test."""

    nodeid: str
    has_failed: bool


@frozen
class RunResult:
    """A controller's last word."""

    exit_code: int
    plan: ImportPlan
    """What the next run should find imported."""
    outdated: str | None
    """Why the run is void: what was kept imported for it is not what it would have imported."""


def run_scratch(server: Scratch) -> Scratch:
    """The temporary folder of a run. It is in the server's, so a killed run leaves nothing."""
    return Scratch(server.root / server.root.name.replace("disttest", "run"))
