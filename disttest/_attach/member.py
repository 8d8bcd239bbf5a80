"""One rank that another launcher has started, as the controller holds it."""

from __future__ import annotations

import contextlib
import re
import signal
import socket
import struct
from collections.abc import Iterator

from disttest._attach import mailbox
from disttest._platform import processes, signalling
from disttest._protocol import events
from disttest._protocol.channel import Channel
from disttest._trace.journal import Journal

_CREDENTIALS = struct.Struct("3i")
_CRASH = re.compile(r"Fatal Python error: (\w+)")
_SIGNAL_BY_WORD = {
    "Segmentation": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal": signal.SIGILL,
}


class AttachedMember:
    """The connection to a rank. Its end is the end of the rank's part in the job."""

    def __init__(self, connection: socket.socket) -> None:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid: int = _CREDENTIALS.unpack(peer)[0]
        self.is_alive = True
        self.is_connected = False
        """Whether torch has made its default group."""
        self.is_unhandled = False
        """Whether it has failed in a way that no Python code was handed."""
        self.has_exit_code = False
        """Whether it has left its parent an exit code to judge."""
        self.exiting: mailbox.Exiting | None = None
        self.asks_for_reports = False
        """It is a launcher, and no rank."""
        self.unread: list[object] = []
        self._channel = Channel(connection.detach())
        self._holdings = contextlib.ExitStack()
        self._holdings.callback(self._channel.close)
        self.close = self._holdings.close
        self._has_result = False
        self._blind_spots: dict[events.BlindSpot, None] = {}
        self._unreported: events.BlindSpot | None = None

    @property
    def has_gone(self) -> bool:
        return self._channel.at_end

    @property
    def blind_spots(self) -> tuple[events.BlindSpot, ...]:
        """Those of a rank that has given no result."""
        return (*self._blind_spots, *filter(None, [self._unreported] * self.has_gone))

    def fileno(self) -> int | None:
        return None if self.has_gone else self._channel.fileno()

    def read_join(self) -> mailbox.Join | None:
        """None until its first message has come."""
        first = next(self._channel.drain(), None)
        self.asks_for_reports = isinstance(first, mailbox.Report)
        if not isinstance(first, mailbox.Join):
            return None
        self.join = first
        probe, memory = self._channel.take_fds(2)
        self._probe, self.journal = Channel(probe), Journal(memory)
        self._holdings.callback(self._probe.close)
        self._holdings.callback(self.journal.close)
        if first.stack is not None:
            self._holdings.callback(first.stack.unlink, missing_ok=True)
        return first

    def read(self) -> None:
        for event in self._channel.drain():
            match event:
                case mailbox.Connected():
                    self.is_connected = True
                case mailbox.Unhandled(is_exit_code=True):
                    self.has_exit_code = True
                case mailbox.Unhandled():
                    self.is_unhandled = True
                case mailbox.Exiting():
                    self.exiting = event
                    self._holdings.callback(event.code_file.unlink, missing_ok=True)
                case mailbox.Unseen(spot):
                    self._blind_spots[spot] = None
                case mailbox.Unreported(spot):
                    self._unreported = spot
                case _:
                    self._has_result |= isinstance(event, events.Finished)
                    self.unread.append(event)

    def events(self) -> Iterator[object]:
        """Those that `read` has got. Exited comes last."""
        unread, self.unread = self.unread, []
        yield from unread
        if (self.has_gone or self.exiting) and self.is_alive:
            self.is_alive = False
            yield events.Exited(self.pid, 0 if self._has_result else self._death())

    def probe(self, command: object) -> None:
        self._probe.send(command)

    def signal(self, number: int) -> None:
        """The open connection shows that the id is still the rank's."""
        self.read()
        if not self.has_gone:
            with contextlib.suppress(ProcessLookupError):
                signalling.send(self.pid, number)

    def stack(self) -> str:
        return self.join.stack.read_text("utf-8", "replace") if self.join.stack else ""

    def late_exit_code(self) -> int:
        """That of a rank which has said that it is exiting, or 0 if there is none."""
        with contextlib.suppress(FileNotFoundError):
            return int.from_bytes(self.exiting.code_file.read_bytes()) if self.exiting else 0
        return 0

    def _death(self) -> int:
        """The signal, as far as its stacks tell."""
        if (crash := _CRASH.search(stack := self.stack())) and crash[1] in _SIGNAL_BY_WORD:
            self.is_unhandled = True
            return -_SIGNAL_BY_WORD[crash[1]]
        return -signal.SIGTERM if stack else processes.UNKNOWN_SIGNAL
