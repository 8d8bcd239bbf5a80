"""The processes of one gang, and the controller's connections to them."""

from __future__ import annotations

import dataclasses
import os
import select
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from disttest._controller.held_store import HeldStore
from disttest._controller.output import RankOutput
from disttest._diagnosis.history import CallHistory
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._protocol.journal import Journal
from disttest._zygote.client import Zygote

_LIVE_OUTPUT_INTERVAL = 0.05


@dataclasses.dataclass
class Member:
    pid: int
    channel: Channel
    probe: Channel
    files: commands.RankFiles
    journal: Journal
    output: RankOutput
    alive: bool = True


class Gang:
    def __init__(self, zygote: Zygote, folder: Path, size: int, live_output: bool) -> None:
        self.folder = folder
        self.size = size
        self.members: list[Member] = []
        self.history = CallHistory(size)
        self.store = HeldStore()
        self._zygote = zygote
        self._live_output = live_output
        self._poller = select.poll()
        self._ranks_by_fd: dict[int, int] = {}
        self._store_fd: int | None = self.store.fileno()
        for fd in (self._store_fd, zygote.channel.fileno()):
            self._poller.register(fd, select.POLLIN)

    def fork(self, order_for: Callable[[int, commands.RankFiles], commands.Fork]) -> None:
        for rank in range(self.size):
            files = commands.RankFiles(self.folder / f"rank-{rank}")
            files.folder.mkdir(parents=True)
            order = order_for(rank, files)
            prefix = "" if order.rank is None else f"[rank {rank}] "
            output = RankOutput(files.log, prefix if self._live_output else None)
            journal = Journal(files.journal)
            (channel, far), (probe, far_probe) = Channel.pair(), Channel.pair()
            try:
                pid = self._zygote.fork(order, (far, far_probe))
            finally:
                os.close(far)
                os.close(far_probe)
            self.members.append(Member(pid, channel, probe, files, journal, output))
            self._ranks_by_fd[channel.fileno()] = rank
            self._poller.register(channel, select.POLLIN)

    def signal(self, ranks: Sequence[int], number: int) -> None:
        for rank in ranks:
            self._zygote.signal(self.members[rank].pid, number)

    def events(self, timeout: float) -> Iterator[tuple[int, object]]:
        """Waits that long at most. A rank's Exited comes after all that the rank sent."""
        if self._live_output:
            timeout = min(timeout, _LIVE_OUTPUT_INTERVAL)
        exits = self._zygote.exits()
        for fd, _ in self._poller.poll(0 if exits else max(timeout, 0) * 1000):
            if fd in self._ranks_by_fd:
                yield from self._drain(self._ranks_by_fd[fd])
            elif fd == self._store_fd:
                self._poller.unregister(fd)
                self._store_fd = None
                self.store.serve()
            else:
                exits += self._zygote.exits()
        for ended in exits:
            rank = [member.pid for member in self.members].index(ended.pid)
            yield from self._drain(rank)
            self.members[rank].alive = False
            yield rank, ended
        for member in self.members:
            member.output.show_live()

    def read_journals(self) -> bool:
        """Returns whether any rank has issued something new."""
        news = [self.history.read(rank, member.journal) for rank, member in enumerate(self.members)]
        return any(news)

    def end(self) -> None:
        """Leaves the folder, since a report may still need the logs."""
        try:
            self._zygote.sweep()
        finally:
            self.store.close()
            for member in self.members:
                for resource in (member.channel, member.probe, member.journal, member.output):
                    resource.close()
            self.members = []

    def _drain(self, rank: int) -> Iterator[tuple[int, object]]:
        channel = self.members[rank].channel
        for event in channel.drain():
            if isinstance(event, events.Described):
                self.history.describe(rank, event.number, event.call)
            else:
                yield rank, event
        if channel.at_end and self._ranks_by_fd.pop(channel.fileno(), None) is not None:
            self._poller.unregister(channel)
