"""A holder: a fork of the zygote that imports the libraries of one rank, and forks that rank.

It has the rank's variables and hash seed, and entropy of its own, as a process of a real job has.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy.random
import torch

from disttest._config import environment
from disttest._frozen import frozen
from disttest._platform import processes
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.log import ImportLog
from disttest._protocol.channel import Channel
from disttest._protocol.imports import HolderSpec, LibraryImport, TorchImport
from disttest._rank import ending
from disttest._zygote import imports
from disttest._zygote.recorder import ImportRecorder


@frozen
class Load:
    """The order to import."""

    torch_parts: Sequence[TorchImport]
    libraries: Sequence[LibraryImport]
    refused: Mapping[str, str]


@frozen
class Loading:
    """A holder's word before each import, so that a crash or a hang can be put down to it."""

    module: str
    """The whole package, if none of that is loaded yet."""


@frozen
class Ready:
    """A holder's word that it has obeyed its last order to import."""


@frozen
class NotForkable:
    """A holder's last word, if an import has made it unfit to fork."""

    reason: str
    finished_parts: Sequence[str] = ()
    """Other libraries' modules that the import had loaded by then."""


@frozen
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

    def __init__(self, channel: Channel, spec: HolderSpec, log: ImportLog | None) -> None:
        self._channel = channel
        self._spec = spec
        self._log = log
        self._zygote = os.getppid()

    def serve(self) -> NoReturn:
        """Leaves by ChildStarted in each child."""
        try:
            environment.enter(self._spec.variables, self._spec.inherits_variables)
            ending.drop_inherited_exit_handlers()
            for seed in (random.seed, numpy.random.seed, torch.default_generator.seed):
                seed()
            with processes.named_as_holder():
                while (order := self._channel.receive()) is not None:
                    if isinstance(order, Child):
                        self._fork(order)
                    elif isinstance(order, Load):
                        self._load(order)
        except ChildStarted:
            INHERITED.hide(self._log, self._spec.is_shared)
            raise
        except BaseException as error:
            self._channel.send(NotForkable(f"cannot be held ({error!r})"))
        os._exit(0)

    def _load(self, load: Load) -> None:
        with processes.silenced():  # The process that first made the import has shown its output.
            for part in load.torch_parts:
                imports.import_if_possible(part)
            for order in load.libraries:
                if order.module not in sys.modules:
                    self._import(order, load.refused)
        self._channel.send(Ready())

    def _import(self, order: LibraryImport, refused: Mapping[str, str]) -> None:
        def refuse(reason: str) -> NoReturn:
            self._channel.send(NotForkable(reason, recorder.finished_parts()))
            os._exit(0)

        recorder = ImportRecorder(order, self._spec.is_shared, refuse)
        self._channel.send(Loading(order.package if recorder.is_first else order.module))
        with imports.without_collections():
            recorder.run(refused)

    def _fork(self, order: Child) -> None:
        fds = self._channel.take_fds(order.descriptors)
        if (pid := _fork_for(self._zygote)) == 0:
            self._channel.close()
            raise ChildStarted(order.message, fds)
        for fd in fds:
            os.close(fd)
        INHERITED.seconds.clear()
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
