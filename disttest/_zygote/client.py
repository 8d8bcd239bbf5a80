"""The controller's handle on a zygote."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import TypeVar

import pytest

from disttest._platform import process_table
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import Scratch
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._protocol.imports import Import, LibraryImport

_Reply = TypeVar("_Reply")
_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.load(open(sys.argv[1], encoding='utf-8'));"
    "from disttest._zygote.standalone import main; main(*arguments)"
)
_CHECK_INTERVAL = 0.2
# A shell stops and continues the processes of a job one by one.
_CHECKS_BEFORE_GIVING_UP = 8


class Zygote:
    """A process that has imported torch, and forks ranks on request."""

    def __init__(
        self, pid: int, channel: Channel, scratch: Scratch, wait: Callable[[], object]
    ) -> None:
        self.scratch = scratch
        self.exit_codes: dict[int, int] = {}
        """By process id, for the ranks that have ended since the last sweep."""
        self.imported: dict[str, None] = {}
        self.libraries: dict[str, LibraryImport] = {}
        self._pid = pid
        self._channel = channel
        self._wait = wait
        self._times_seen_stopped = 0
        self._next_check = 0.0
        self._loss: InfrastructureFailure | None = None

    @classmethod
    def spawn(
        cls,
        config: pytest.Config,
        scratch: Scratch,
        preload: Sequence[str],
        extra_variables: Mapping[str, str],
    ) -> Zygote:
        """Starts a new interpreter, which has to import torch for itself."""
        channel, far = Channel.pair()
        args = list(map(str, config.invocation_params.args))
        with tempfile.NamedTemporaryFile("w", dir=scratch.root, delete=False) as settings:
            json.dump([sys.path, far, str(scratch.root), preload, args], settings)
        # An xdist worker's ranks are not workers, and no test is running yet.
        dropped = ("PYTEST_CURRENT_TEST", "COV_CORE_")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        process = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, settings.name],
            stdin=subprocess.DEVNULL,
            pass_fds=[far],
            cwd=config.invocation_params.dir,
            env={**variables, **extra_variables},
        )
        os.close(far)
        return cls(process.pid, channel, scratch, process.wait)

    def fileno(self) -> int:
        return self._channel.fileno()

    def import_modules(self, modules: Iterable[str]) -> None:
        """For parts of torch."""
        if new := tuple(name for name in modules if name not in self.imported):
            self.imported.update(dict.fromkeys(new))
            # This may be inside an import of the user's. The next request will meet the fault.
            with contextlib.suppress(InfrastructureFailure):
                self._send(Import(new, dict(os.environ)))

    def import_libraries(self, orders: Iterable[LibraryImport]) -> None:
        for order in orders:
            if order.module not in self.libraries:
                self.libraries[order.module] = order
                with contextlib.suppress(InfrastructureFailure):
                    self._send(order)

    def fork(self, order: commands.Fork, fds: Sequence[int]) -> int:
        self._send(order, fds)
        return self._reply(events.Forked).pid

    def signal(self, pid: int, number: int) -> None:
        self._send(commands.Signal(pid, number))

    def sweep(self) -> None:
        """Returns when no rank and no descendant of one is left."""
        self._send(commands.Sweep())
        self._reply(events.Swept)
        self.exit_codes.clear()

    def read(self) -> list[object]:
        """Takes note of the ranks that have ended, and returns the other messages."""
        others = []
        for message in self._channel.drain():
            if isinstance(message, events.Exited):
                self.exit_codes[message.pid] = message.code
            elif isinstance(message, events.Refused):
                raise self._lost(message.reason)
            else:
                others.append(message)
        if self._channel.at_end:
            raise self._lost(
                "the process that forks the ranks was killed; the machine may be out of memory"
            )
        return others

    def check_awake(self) -> None:
        """To be called a few times a second while waiting for anything that it should say."""
        if (now := monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_INTERVAL
        is_stopped = process_table.is_stopped(self._pid)
        self._times_seen_stopped = self._times_seen_stopped + 1 if is_stopped else 0
        if self._times_seen_stopped >= _CHECKS_BEFORE_GIVING_UP:
            raise self._lost(
                f"the process that forks the ranks (id {self._pid}) was stopped by a signal or a "
                "debugger. To pause a run, stop its whole process group, as Ctrl-Z does"
            )

    def close(self) -> None:
        self._channel.hang_up()
        if process_table.is_stopped(self._pid):  # It has the ranks and their children to end.
            os.kill(self._pid, signal.SIGCONT)
        with contextlib.suppress(ChildProcessError):
            self._wait()
        self.scratch.remove()

    def _lost(self, reason: str) -> InfrastructureFailure:
        self._loss = self._loss or InfrastructureFailure(reason)
        return self._loss

    def _send(self, command: object, fds: Sequence[int] = ()) -> None:
        self._await(select.POLLOUT)
        self._channel.send(command, fds)

    def _reply(self, kind: type[_Reply]) -> _Reply:
        while True:
            self._await(select.POLLIN)
            for message in self.read():
                if isinstance(message, kind):
                    return message

    def _await(self, readiness: int) -> None:
        if self._loss is not None:
            raise self._loss
        waiter = select.poll()
        waiter.register(self._channel, readiness)
        while not waiter.poll(_CHECK_INTERVAL * 1000):
            self.check_awake()


ZYGOTE = pytest.StashKey[Zygote]()
