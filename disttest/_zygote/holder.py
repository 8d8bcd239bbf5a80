"""A holder: a fork of the zygote that has imported libraries, and forks ranks in its place.

An import cannot be undone. Making it here leaves the zygote clean if the library is unfit to share.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from disttest._platform import processes
from disttest._platform.imports import lookup
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.recorder import ImportRecorder
from disttest._platform.imports.refusals import Refusals
from disttest._protocol.channel import Channel
from disttest._protocol.imports import Import, LibraryImport
from disttest._zygote import imports

Order = Import | LibraryImport


@dataclasses.dataclass(frozen=True)
class Ready:
    """A holder's word that it has obeyed its last order to import."""

    pid: int
    names_read: frozenset[str]
    """The variables in which a rank must agree with the holder."""
    files: tuple[str, ...]
    """Those of the modules that the order has loaded."""


@dataclasses.dataclass(frozen=True)
class NotForkable:
    """A holder's last word, if an import has made it unfit to fork."""

    reason: str
    finished_parts: tuple[str, ...] = ()
    """Other packages' modules that the import had loaded by then."""


@dataclasses.dataclass(frozen=True)
class Child:
    """The order to fork. Its descriptors come with it, and the answer is the child's id."""

    message: object
    descriptors: int


class ChildStarted(BaseException):
    """The way up the stack for a new child, to where the zygote's loop was entered."""

    def __init__(self, message: object, fds: Sequence[int]) -> None:
        self.message = message
        self.fds = fds


class Holder:
    """The holder's side."""

    def __init__(
        self, channel: Channel, refusals: Refusals, variables: Mapping[str, str] | None
    ) -> None:
        self._channel = channel
        self._refusals = refusals
        self._zygote = os.getppid()
        self._recorder = ImportRecorder(refusals, variables, lambda reason: self._on_hazard(reason))
        self._on_hazard: Callable[[str], None] = self._give_up
        self._reported: set[str] = set(sys.modules)

    def serve(self) -> NoReturn:
        """Leaves by ChildStarted in each child."""
        try:
            with processes.named_as_holder():
                while (order := self._channel.receive()) is not None:
                    self._obey(order)
        except ChildStarted:
            raise
        except BaseException as error:
            self._give_up(f"cannot be recorded ({error!r})")
        os._exit(0)

    def split_off(self, orders: Sequence[Order], own_fds: Sequence[int]) -> None:
        """For a new rank that no holder suits: imports here, and leaves a copy as a holder.

        So all the ranks of a gang import at the same time, and none does so twice.
        """
        hazards: list[tuple[str, str]] = []
        for order in orders:
            package = order.package if isinstance(order, LibraryImport) else "torch"
            self._on_hazard = lambda reason, name=package: hazards.append((name, reason))  # type: ignore[misc]
            with imports.cuda_reported(self._on_hazard):
                self._import(order)
        for package, reason in hazards:
            self._refusals.add(package, reason)
        if not hazards and _fork_for(self._zygote) == 0:
            for fd in own_fds:
                os.close(fd)
            self._on_hazard = self._give_up
            self._say_ready()
            self.serve()
        self._channel.close()

    def _obey(self, order: object) -> None:
        if isinstance(order, Child):
            self._fork(order)
            return
        assert isinstance(order, Import | LibraryImport)
        with imports.cuda_reported(self._give_up):
            self._import(order)
        self._say_ready()

    def _import(self, order: Order) -> None:
        INHERITED.show_all()
        with _silenced(), imports.without_collections():
            if isinstance(order, Import):
                imports.import_if_possible(order.modules, order.variables)
            else:
                self._recorder.run(order)

    def _say_ready(self) -> None:
        new = sys.modules.keys() - self._reported
        self._reported |= new
        files = tuple(filter(None, (lookup.file_of(sys.modules[name]) for name in new)))
        self._channel.send(Ready(os.getpid(), frozenset(self._recorder.names_read), files))

    def _give_up(self, reason: str) -> NoReturn:
        self._channel.send(NotForkable(reason, tuple(self._recorder.finished_parts())))
        os._exit(0)

    def _fork(self, order: Child) -> None:
        fds = self._channel.take_fds(order.descriptors)
        INHERITED.hide_all()
        if (pid := _fork_for(self._zygote)) == 0:
            self._channel.close()
            raise ChildStarted(order.message, fds)
        for fd in fds:
            os.close(fd)
        self._channel.send(pid)


def _fork_for(zygote: int) -> int:
    """Like os.fork, but the zygote adopts the child, and so sees it end like any other."""
    pid_read, pid_write = os.pipe()
    adopted_read, adopted_write = os.pipe()
    if (go_between := os.fork()) == 0:
        try:
            if pid := os.fork():
                os.write(pid_write, str(pid).encode())
                os._exit(0)
        except OSError:
            os._exit(1)
        for fd in (pid_read, pid_write, adopted_write):
            os.close(fd)
        os.read(adopted_read, 1)
        os.close(adopted_read)
        processes.die_with(zygote)
        return 0
    os.close(pid_write)
    os.close(adopted_read)
    os.waitpid(go_between, 0)
    os.close(adopted_write)
    answer = os.read(pid_read, 32)
    os.close(pid_read)
    return int(answer or -1)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The process that first made the import has shown what it prints."""
    processes.flush_output()
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    nothing = os.open(os.devnull, os.O_WRONLY)
    for fd in saved:
        os.dup2(nothing, fd)
    os.close(nothing)
    try:
        yield
    finally:
        processes.flush_output()
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)
