"""What the first host of a job and the job's other processes say to each other."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from disttest._frozen import frozen
from disttest._protocol.imports import LibraryImport


class Hello(NamedTuple):
    """A process's first message. Like Exit, it must stay readable to other releases."""

    rank: int
    size: int
    node: int
    local_rank: int
    host: str
    versions: Mapping[str, str]
    cpus: frozenset[int]


class Exit(NamedTuple):
    """The run's result. It is answered with Done, and the process exits when the link closes."""

    code: int
    message: str | None = None


@frozen
class Done:
    """The answer to a request."""

    problem: str | None = None
    component: str = "job"
    pids: tuple[int, ...] = ()
    shared_gpu_note: str | None = None


@frozen
class UseCpus:
    """The order to run on the CPUs of all of the host's processes."""

    cpus: frozenset[int]


@frozen
class CompareFiles:
    """The request to check that a host has the same files, below its own `root`."""

    root: Path
    digests: Mapping[Path, str]


@frozen
class FindFile:
    """The request to look for a file that the first host has just made."""

    path: Path
    seconds: float


@frozen
class ForkRanks:
    """The request to fork a host's part of a gang."""

    orders: Any
    torch_modules: tuple[str, ...]
    libraries: tuple[LibraryImport, ...]
    """Both are those that the first host's zygote has."""


@frozen
class EndRanks:
    """The request to leave nothing of the gang."""


@frozen
class ToRank:
    """A command for a rank's main thread, or for its monitor."""

    rank: int
    command: object
    is_probe: bool = False


@frozen
class SignalRank:
    """The order to signal a rank."""

    rank: int
    number: int


@frozen
class RankUpdate:
    """What has become of a rank since the last news. The rest is at least as new as the events."""

    rank: int
    output: bytes = b""
    events: tuple[object, ...] = ()
    entries: tuple[int, ...] = ()
    """What is new in its journal."""
    is_stopped: bool = False
    stack: str = ""
