"""What the controller tells the zygote and the ranks."""

from __future__ import annotations

import signal
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from disttest._frozen import frozen
from disttest._protocol.imports import HolderSpec
from disttest._protocol.places import Place

STACK_SIGNAL = signal.SIGRTMIN + 7
"""Makes a rank write the stacks of its threads to its stack file, and die."""


@frozen
class RankFiles:
    """The files that the controller and one rank share."""

    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "output"

    @property
    def stack(self) -> Path:
        return self.folder / "stack"


@frozen
class Fork:
    """The zygote's order for a rank. Its two channels and its journal come as descriptors."""

    rank: int | None
    """None for the process that runs single_process tests."""
    size: int
    files: RankFiles
    scratch: Path
    """The folder of all the run's temporary files."""
    holder: HolderSpec
    """Its variables, and the libraries that it inherits."""
    seed: int
    seed_per_rank: bool
    """For the import of test files. Each test says for itself."""
    absl_flags: tuple[str, ...]
    coverage: Mapping[str, Any] | None
    """The options of the controller's coverage measurement."""
    pytest_options: Mapping[str, Any]
    """Values that the controller's plugins chose, and on which the ranks must agree."""
    place: Place
    gpu: int | None = None
    role: Callable[[Any, Any], Callable[[int], NoReturn]] | None = None
    """If given, the process becomes this in place of a rank, as a dry run's fork server does."""
    is_alone: bool = False
    """It is a rank of a dry run, and so has no journal that the controller reads."""
    reports_imports: bool = True


@frozen
class Signal:
    """The zygote's order to signal a rank. It alone knows that the id has not been reused."""

    pid: int
    number: int


@frozen
class Sweep:
    """The zygote's order to end every rank and all their descendants."""


@frozen
class Lend:
    """The zygote's order to serve another channel until that closes. It comes as a descriptor."""


@frozen
class Start:
    """The first step of a rank: take its device and join its group."""

    pids: tuple[int, ...]
    backend: str
    """As the user names it."""
    torch_backend: str | None
    """None if the harness makes no group."""
    store_file: Path | None
    """None across hosts, where the group meets in the controller's store."""
    held_port: int | None
    """The port of the store that the controller holds open for `env://`."""
    observes: bool
    sanitizes: bool
    unshared: str | None = None
    """Why the ranks cannot share a folder, if they cannot."""
    replaces_backend: bool = False
    """`backend` takes the place of the one that a script asks for."""
    prepare: Callable[[Any], None] | None = None
    """Takes the pytest config, in the process that runs single_process tests."""


@frozen
class Collect:
    """The step that imports a test file and lists its tests."""

    path: Path
    variables: Mapping[str, str]
    """Set for the import alone."""
    only: frozenset[str] | None = None
    """The node ids of the tests that the gang can get to, if the others may be left out."""


class NodeKey(NamedTuple):
    """The name of a test or collector. Files outside pytest's rootdir can share node ids."""

    path: Path
    nodeid: str


TestContext = Callable[[int], AbstractContextManager[object]]
"""Takes a rank's number, and gives a context manager for that rank to run a test in."""


@frozen
class RunTest:
    """The step that runs one test, with the set-up and teardown of its fixtures."""

    test: NodeKey
    location: tuple[str, int | None, str]
    """pytest's `item.location`, which is slow for each rank to find again."""
    successor: NodeKey | None
    tmp_path: Path
    phase: int
    check_collectives: bool
    xfail: Mapping[str, Any] | None
    """The arguments of a mark that a conftest put on this combination alone."""
    seed_per_rank: bool | None
    contexts: tuple[TestContext, ...] = ()


def nodes_folder_name(tmp_path: Path) -> str:
    """That of the folder, in each host's scratch, which has the test's folder for each node."""
    return f"{tmp_path.name}-nodes"


@frozen
class RunTorchCase:
    """The step that runs a test of torch's MultiProcessTestCase or MultiProcContinuousTest."""

    path: Path
    class_names: tuple[str, ...]
    """The way from the module to the class."""
    method: str
    store_file: str
    keywords: Mapping[str, Any]
    check_collectives: bool


@frozen
class Proceed:
    """Leave for a rank that has failed to tear down, now that its peers are out of the way."""


@frozen
class GrantTerminal:
    """The loan of the terminal to a debugger. Its input and output come as descriptors."""


@frozen
class TearDown:
    """The step that finishes the fixtures that are still set up."""


@frozen
class Quit:
    """The last step: join the threads, run the exit handlers and exit."""

    destroys_group: bool
    """Not in a broken gang, where that may wait for calls that never end."""


@frozen
class Probe:
    """The question, on the probe channel, of what a rank's threads are doing."""

    number: int


@frozen
class Cancel:
    """The order, on the probe channel, to leave a test that has failed on another rank."""
