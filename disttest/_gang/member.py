"""One rank, as the controller holds it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Protocol

from disttest._gang.output import RankOutput
from disttest._platform import process_table
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._trace import journal
from disttest._trace.history import JournalReader
from disttest._zygote.client import Zygote


class WatchedRank(Protocol):
    """All that the diagnosis needs of a rank, whoever has started it."""

    @property
    def is_alive(self) -> bool:
        """True until `events` has given its Exited."""

    @property
    def journal(self) -> JournalReader: ...

    def probe(self, command: object) -> None:
        """To its monitor, which reads at any time."""


class Member(WatchedRank, Protocol):
    """All that a gang and a step need of a rank. Nothing here supposes that it is on this host."""

    @property
    def pid(self) -> int: ...

    def fileno(self) -> int | None:
        """What becomes readable when it has sent something; None if nothing more can come."""

    def events(self, is_readable: bool) -> Iterator[object]:
        """Never waits. Exited comes after all that the rank sent."""

    def send(self, command: object) -> None:
        """To its main thread, which reads between steps."""

    def lend_terminal(self) -> None: ...

    def signal(self, number: int) -> None: ...

    def is_stopped(self) -> bool: ...

    def show_output(self, to_the_end: bool = False) -> None:
        """Prints what is new, if output is live."""

    def output(self) -> str:
        """What it has printed since `forget_output`, shortened if huge."""

    def log(self) -> bytes:
        """The same, as it was written."""

    def forget_output(self) -> None:
        """Up to where `output` last read."""

    def stack(self) -> str:
        """What its threads were doing when it died, if it could tell."""

    def close(self) -> None: ...


class LoggingMember:
    """The part of a member that reads its output from a log on this host."""

    _output: RankOutput

    def show_output(self, to_the_end: bool = False) -> None:
        self._output.show_live(to_the_end)

    def output(self) -> str:
        return self._output.peek()

    def log(self) -> bytes:
        return self._output.peek_bytes()

    def forget_output(self) -> None:
        self._output.forget()


class LocalMember(LoggingMember):
    """The part of a member that talks to a process on this host."""

    files: commands.RankFiles
    _channel: Channel
    _probe: Channel

    def fileno(self) -> int | None:
        return None if self._channel.at_end else self._channel.fileno()

    def send(self, command: object) -> None:
        self._channel.send(command)

    def probe(self, command: object) -> None:
        self._probe.send(command)

    def lend_terminal(self, keyboard_and_screen: tuple[int, int] = (0, 1)) -> None:
        self._channel.send(commands.GrantTerminal(), keyboard_and_screen)

    def stack(self) -> str:
        try:
            return self.files.stack.read_text("utf-8", "replace")
        except OSError:
            return ""


class ForkedMember(LocalMember):
    """A member that a zygote on this host has forked."""

    def __init__(self, zygote: Zygote, order: commands.Fork, live_prefix: str | None) -> None:
        self.is_alive = True
        self._zygote = zygote
        self.files = order.files
        order.files.folder.mkdir(parents=True)
        with contextlib.ExitStack() as far_ends, contextlib.ExitStack() as near_ends:
            self._output = RankOutput(order.files.log, live_prefix)
            near_ends.callback(self._output.close)
            fds, channels = [], []
            for _ in range(2):
                channel, far = Channel.pair()
                near_ends.callback(channel.close)
                far_ends.callback(os.close, far)
                channels.append(channel)
                fds.append(far)
            self._channel, self._probe = channels
            self.journal = journal.Journal(memory := journal.create_memory())
            near_ends.callback(self.journal.close)
            self.pid = zygote.fork(order, (*fds, memory))
            self.close = near_ends.pop_all().close

    def events(self, is_readable: bool) -> Iterator[object]:
        code = self._zygote.exit_codes.pop(self.pid, None)
        if is_readable or code is not None:
            yield from self._channel.drain()
        if code is not None:
            self.is_alive = False
            yield events.Exited(self.pid, code)

    def signal(self, number: int) -> None:
        self._zygote.signal(self.pid, number)

    def is_stopped(self) -> bool:
        return process_table.is_stopped(self.pid)
