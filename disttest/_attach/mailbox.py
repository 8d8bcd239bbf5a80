"""The folder through which a process finds the controller, and what they tell each other."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from disttest._platform import descriptors
from disttest._protocol.channel import Channel

if TYPE_CHECKING:  # A launcher imports this module too, and its ranks wait for that.
    from disttest._protocol.events import BlindSpot
    from disttest._trace.calls import Site

VARIABLE = "DISTTEST_ATTACH"
_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")


class Settings(NamedTuple):
    """How the ranks that join from now on are to be watched."""

    observes: bool
    sanitizes: bool
    seed: int
    backend: str | None = None
    """The one that takes the place of the program's."""


class Join(NamedTuple):
    """A process's first message. Its probe channel and its journal come as descriptors."""

    job: str
    """The same in all members of a default group, and in no group that exists at the same time."""
    rank: int
    size: int
    argv: tuple[str, ...]
    site: Site | None
    stack: Path | None
    """The file that gets its stacks when it crashes or is ended."""
    may_restart: bool
    """Its launcher will start the job again if a rank fails."""


class Peers(NamedTuple):
    """The controller's word, on the probe channel, that all members have joined."""

    pids: tuple[int, ...]


class Connected(NamedTuple):
    """A rank's word that torch has made its default group."""


class Unseen(NamedTuple):
    """A blind spot, sent at once since some launchers end every rank with SIGKILL."""

    spot: BlindSpot


class Unreported(NamedTuple):
    """A rank's word of the blind spot that it would leave, were it killed now."""

    spot: BlindSpot | None


class Report(NamedTuple):
    """The request that idle ranks report on their training, since they may be about to be killed.

    A launcher sends it in place of Join, and waits. The controller passes it on to the ranks.
    """


class Unhandled(NamedTuple):
    """A rank's word that it is failing, and that no Python code has been handed the failure."""

    is_exit_code: bool = False
    """It exits on purpose, so a parent that reads its exit code has been handed the failure."""


class Exiting(NamedTuple):
    """A rank's last word if SystemExit ends it, with a code that Python shows to no hook.

    It keeps its connection until it has exited.
    """

    code_file: Path
    """It will hold the exit code, as one byte."""
    site: Site | None


class PoolWait(NamedTuple):
    """A process's word that its main thread waits for a result of a multiprocessing Pool."""

    workers: frozenset[int]
    open_tasks: float
    """Those of the whole pool that have no result yet."""
    timeout: float


class Mailbox(NamedTuple):
    """The folder, which only this user can enter."""

    folder: Path

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Those that lead each Python process below this one here."""
        search_path = filter(None, (_STARTUP_FOLDER, inherited.get("PYTHONPATH")))
        return {VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(search_path)}

    @contextlib.contextmanager
    def address(self) -> Iterator[str]:
        """That of the socket. It is short enough for one, however long the folder's path is."""
        fd = os.open(self.folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{fd}/socket"
        finally:
            os.close(fd)

    def connect(self) -> Channel:
        with socket.socket(socket.AF_UNIX) as connection, self.address() as address:
            connection.connect(address)
            return Channel(connection.detach())

    def write_settings(self, settings: Settings) -> None:
        (self.folder / "new-settings").write_bytes(pickle.dumps(settings))
        (self.folder / "new-settings").replace(self.folder / "settings")

    def read_settings(self) -> Settings:
        settings: Settings = pickle.loads((self.folder / "settings").read_bytes())
        return settings

    def note_exit_code_read(self, pid: int) -> None:
        """For the parent of a process that has failed."""
        with contextlib.suppress(OSError):
            (self.folder / f"read-{pid}").touch()

    def was_exit_code_read(self, pid: int) -> bool:
        return (self.folder / f"read-{pid}").exists()

    def note_pool_wait(self, wait: PoolWait | None) -> None:
        """None when the wait is over."""
        path, new = (self.folder / f"{name}-{os.getpid()}" for name in ("pool", "new-pool"))
        with contextlib.suppress(OSError):
            if wait is None:
                path.unlink()
            else:
                new.write_bytes(pickle.dumps(wait))
                new.replace(path)

    def pool_waits(self) -> Iterator[PoolWait]:
        for path in self.folder.glob("pool-*"):
            with contextlib.suppress(FileNotFoundError):
                yield pickle.loads(path.read_bytes())

    def add_problem(self, text: str) -> None:
        """For a process that cannot be watched."""
        descriptors.append_if_possible(self.folder / "problems", f"{text}\n".encode())

    def take_problems(self) -> list[str]:
        if not (path := self.folder / "problems").exists():
            return []
        lines = path.read_text("utf-8", "replace").splitlines()
        path.unlink()
        return list(dict.fromkeys(lines))


class Listener(NamedTuple):
    """The controller's end of a mailbox. Ranks can join before it begins to read."""

    mailbox: Mailbox
    socket: socket.socket

    @classmethod
    def create(cls, folder: Path, settings: Settings) -> Listener:
        folder.mkdir(0o700, parents=True)
        (box := Mailbox(folder)).write_settings(settings)
        with box.address() as address:
            server = socket.create_server(address, family=socket.AF_UNIX, backlog=1024)
        server.setblocking(False)
        return cls(box, server)


def find() -> Mailbox | None:
    """None if the variable has been taken away, or the run is over."""
    folder = os.environ.get(VARIABLE, "")
    return Mailbox(Path(folder)) if os.path.isdir(folder) else None
