"""What the controller tells the zygote and the ranks."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

STACK_SIGNAL = signal.SIGRTMIN + 7
"""Makes a rank write the stacks of its threads to its stack file, and die."""


@dataclasses.dataclass(frozen=True)
class RankFiles:
    """The files that the controller and one rank share."""

    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "output"

    @property
    def stack(self) -> Path:
        return self.folder / "stack"

    @property
    def journal(self) -> Path:
        return self.folder / "journal"


@dataclasses.dataclass(frozen=True)
class Fork:
    """To the zygote, with two descriptors: the rank's main channel and its probe channel."""

    rank: int | None
    """None for the process that runs single_process tests."""
    size: int
    files: RankFiles
    variables: Mapping[str, str]
    inherits_variables: bool
    """Whether `variables` adds to the zygote's environment rather than replaces it."""
    seed: int
    absl_flags: tuple[str, ...]
    coverage: Mapping[str, Any] | None
    """The options of the controller's coverage measurement."""


@dataclasses.dataclass(frozen=True)
class Import:
    """To the zygote: load these for all later ranks. A failure is left for them to meet."""

    modules: tuple[str, ...]
    variables: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Signal:
    """To the zygote, which alone knows that the id has not been reaped and reused."""

    pid: int
    number: int


@dataclasses.dataclass(frozen=True)
class Sweep:
    """To the zygote: end every rank and all their descendants."""


@dataclasses.dataclass(frozen=True)
class Start:
    pids: tuple[int, ...]
    backend: str
    """As the user names it."""
    torch_backend: str | None
    """None if the harness makes no group."""
    store_file: Path
    gpu: int | None
    held_port: int | None
    """The port of the store that the controller holds open for `env://`."""
    observes: bool


@dataclasses.dataclass(frozen=True)
class Collect:
    path: Path
    variables: Mapping[str, str]
    """Set for the import alone."""


class NodeKey(NamedTuple):
    """Files outside pytest's rootdir can have the same node ids."""

    path: Path
    nodeid: str


@dataclasses.dataclass(frozen=True)
class RunTest:
    test: NodeKey
    successor: NodeKey | None
    tmp_path: Path
    phase: int
    check_collectives: bool
    xfail: Mapping[str, Any] | None
    """The arguments of a mark that a conftest put on this combination alone."""


@dataclasses.dataclass(frozen=True)
class RunTorchCase:
    """A test of torch's MultiProcessTestCase or MultiProcContinuousTest."""

    path: Path
    class_names: tuple[str, ...]
    """The way from the module to the class."""
    method: str
    store_file: str
    keywords: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Proceed:
    """To a rank that has failed: its peers are out of the way, so it may tear down."""


@dataclasses.dataclass(frozen=True)
class GrantTerminal:
    """With two descriptors: the terminal's input and output."""


@dataclasses.dataclass(frozen=True)
class TearDown:
    """Finish the fixtures that are still set up."""


@dataclasses.dataclass(frozen=True)
class Quit:
    """Destroy the group and exit."""


@dataclasses.dataclass(frozen=True)
class Probe:
    """On the probe channel: say what you are doing."""
