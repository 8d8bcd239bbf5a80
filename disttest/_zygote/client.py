"""The controller's handle on a zygote."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections.abc import Callable, Collection, Iterable, Sequence
from time import monotonic
from typing import TypeVar

from disttest._platform import process_table
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._protocol.imports import Hold, HolderSpec, TorchImport

_Reply = TypeVar("_Reply")
_CHECK_INTERVAL = 0.2
_FIRST_CHECK = 1.5  # A short run is spared the import of psutil.
# A shell stops and continues the processes of a job one by one.
_CHECKS_BEFORE_GIVING_UP = 8


class Zygote:
    """A process that has imported torch, and forks ranks on request."""

    def __init__(self, pid: int, channel: Channel, wait: Callable[[], object]) -> None:
        self.pid = pid
        self.exit_codes: dict[int, int] = {}
        """By process id, for the ranks that have ended since the last sweep."""
        self._imported: set[str] = set()
        self._channel = channel
        self._wait = wait
        self._times_seen_stopped = 0
        self._next_check: float | None = None
        self._loss: InfrastructureFailure | None = None

    @staticmethod
    def close_all(zygotes: Collection[Zygote]) -> None:
        """Returns when they, and all their descendants, have ended."""
        zygotes = [each for each in zygotes if each.fileno() >= 0]
        for zygote in zygotes:
            zygote._channel.hang_up()
            if not zygote._channel.at_end:  # If it is stopped, it still has the ranks to end.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(zygote.pid, signal.SIGCONT)
        for zygote in zygotes:
            with contextlib.suppress(ChildProcessError):
                zygote._wait()

    def lend(self) -> int:
        """The descriptor of a new channel, which it serves in place of this one until it closes."""
        near, far = (each.detach() for each in socket.socketpair())
        self._send(commands.Lend(), [far])
        os.close(far)
        return near

    def leave(self) -> None:
        """For a new fork of this process."""
        self._channel.close()

    def fileno(self) -> int:
        return self._channel.fileno()

    def import_modules(self, modules: Iterable[str]) -> None:
        """For parts of torch."""
        if new := tuple(name for name in modules if name not in self._imported):
            self._imported.update(new)
            self._send_if_possible(TorchImport(new, dict(os.environ)))

    def hold(self, spec: HolderSpec, is_complete: bool) -> None:
        self._send_if_possible(Hold(spec, is_complete))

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
        now = monotonic()
        self._next_check = self._next_check or now + _FIRST_CHECK
        if now < self._next_check:
            return
        self._next_check = now + _CHECK_INTERVAL
        is_stopped = process_table.is_stopped(self.pid)
        self._times_seen_stopped = self._times_seen_stopped + 1 if is_stopped else 0
        if self._times_seen_stopped >= _CHECKS_BEFORE_GIVING_UP:
            raise self._lost(
                f"the process that forks the ranks (id {self.pid}) was stopped by a signal or a "
                "debugger. To pause a run, stop its whole process group, as Ctrl-Z does"
            )

    def _lost(self, reason: str) -> InfrastructureFailure:
        self._loss = self._loss or InfrastructureFailure(reason)
        return self._loss

    def _send(self, command: object, fds: Sequence[int] = ()) -> None:
        self._await(select.POLLOUT)
        self._channel.send(command, fds)

    def _send_if_possible(self, command: object) -> None:
        """This may be inside an import of the user's. The next request will meet the fault."""
        with contextlib.suppress(InfrastructureFailure):
            self._send(command)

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
