"""The controller's handles on a fork server, and on the rank that it has forked."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from disttest._dry_run.messages import ForkServerReady, ForkServerSettings
from disttest._gang.member import LocalMember
from disttest._gang.output import RankOutput
from disttest._platform import process_table, signalling
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._zygote.client import Zygote

_LAST_WORDS = 600


class ForkClient:
    """A process that forks ranks, one at a time."""

    def __init__(self, zygote: Zygote, order: commands.Fork, settings: ForkServerSettings) -> None:
        self.settings = settings
        self.is_ready = False
        self.has_ended = False
        self._log = order.files.log
        self._rank: LoneRank | None = None
        order.files.folder.mkdir(parents=True)
        self._channel, far = Channel.pair()
        with contextlib.ExitStack() as far_ends, open(os.devnull) as nothing:
            far_ends.callback(os.close, far)
            # A fork server is not probed, and neither it nor its ranks share a journal.
            self._probe, far_probe = Channel.pair()
            far_ends.callback(os.close, far_probe)
            fds = (far, far_probe, nothing.fileno())
            self._pid = zygote.fork(dataclasses.replace(order, role=settings), fds)

    def fileno(self) -> int | None:
        return None if self._channel.at_end else self._channel.fileno()

    def read(self) -> None:
        for message in self._channel.drain():
            if isinstance(message, ForkServerReady):
                self.is_ready = True
            elif isinstance(message, events.Forked) and self._rank:
                self._rank.note_fork(message.pid)
            elif (
                isinstance(message, events.Exited) and self._rank and self._rank.pid == message.pid
            ):
                self._rank.exit = message
        self.has_ended = self._channel.at_end

    def is_stopped(self) -> bool:
        return process_table.is_stopped(self._pid)

    def failure(self, what: str) -> InfrastructureFailure:
        said = ""
        with contextlib.suppress(OSError):
            said = self._log.read_text("utf-8", "replace").strip()[-_LAST_WORDS:]
        return InfrastructureFailure(
            f"a process that forks the ranks of the dry run {what}{f': {said}' if said else ''}"
        )

    def fork(self, order: commands.Fork, live_prefix: str | None) -> LoneRank:
        with contextlib.ExitStack() as far_ends:
            (channel, far), (probe, far_probe) = Channel.pair(), Channel.pair()
            far_ends.callback(os.close, far)
            far_ends.callback(os.close, far_probe)
            self._rank = LoneRank(order.files, channel, probe, live_prefix)
            self._channel.send(dataclasses.replace(order, is_alone=True), (far, far_probe))
        return self._rank

    def close(self) -> None:
        """It then ends what its last rank has left, and exits."""
        self._channel.hang_up()
        self._probe.close()


class _NoJournal:
    """The journal of a rank that keeps its calls to itself until it ends."""

    length = 0

    def read(self, start: int, end: int) -> list[int]:
        return []


class LoneRank(LocalMember):
    """A member that a fork server forks. It is reaped only at the next order: signals are safe."""

    def __init__(
        self, files: commands.RankFiles, channel: Channel, probe: Channel, live_prefix: str | None
    ) -> None:
        files.folder.mkdir(parents=True)
        self.pid = 0
        """Until the fork server has said."""
        self.is_alive = True
        self.journal = _NoJournal()
        self.exit: events.Exited | None = None
        self.files = files
        self._channel = channel
        self._probe = probe
        self._output = RankOutput(files.log, live_prefix)
        self._early_signals: list[int] = []

    def note_fork(self, pid: int) -> None:
        self.pid = pid
        for number in self._early_signals:
            self.signal(number)

    def events(self, is_readable: bool) -> Iterator[object]:
        if is_readable or self.exit:
            yield from self._channel.drain()
        if self.exit and self.is_alive:
            self.is_alive = False
            yield self.exit

    def signal(self, number: int) -> None:
        if not self.pid:
            self._early_signals.append(number)
        elif self.exit is None:
            with contextlib.suppress(ProcessLookupError):
                signalling.send(self.pid, number)

    def is_stopped(self) -> bool:
        return bool(self.pid) and process_table.is_stopped(self.pid)

    def close(self) -> None:
        self._channel.close()
        self._probe.close()
        self._output.close()
