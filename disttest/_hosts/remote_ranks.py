"""The ranks of a gang that are on another host, as the controller holds them."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from disttest._gang.local_ranks import RankOrders
from disttest._gang.member import LoggingMember
from disttest._gang.output import RankOutput
from disttest._hosts import messages
from disttest._hosts.host_link import HostLink
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands, events

_TICK = 0.25


class RemoteHost:
    """The link to one host's agent."""

    def __init__(self, link: HostLink, name: str) -> None:
        self.link = link
        self.name = name
        """Such as `node 1 (gpu-b)`."""
        self.members: dict[int, RemoteMember] = {}
        self._answers: collections.deque[messages.Done] = collections.deque()
        self._unanswered = 0

    def ask(self, request: object) -> None:
        self._unanswered += 1
        self.link.send(request)

    def answer(self, while_waiting: Callable[[], None] = lambda: None) -> messages.Done | None:
        """That to the last request. None if the host is lost."""
        while self.read() and len(self._answers) < self._unanswered:
            while_waiting()
            self.link.wait(_TICK)
        answers, self._answers = self._answers, collections.deque()
        is_whole, self._unanswered = len(answers) == self._unanswered, 0
        return answers[-1] if is_whole and answers else None

    def read(self) -> bool:
        """Hands each member its news. False once the host is lost."""
        loss = self.link.loss
        for message in self.link.drain():
            if isinstance(message, messages.Done):
                self._answers.append(message)
            elif isinstance(message, messages.RankUpdate) and message.rank in self.members:
                self.members[message.rank].take(message)
        for member in self.members.values() if loss else ():
            member.lose(loss or "")
        return loss is None


class RemoteRanks:
    """One other host's part of a gang."""

    def __init__(
        self,
        host: RemoteHost,
        request: messages.ForkRanks,
        folder: Path,
        live_output: bool,
        while_waiting: Callable[[], None],
    ) -> None:
        self.shared_gpu_note: str | None = None
        self._host = host
        self._request = request
        self._folder = folder
        self._live_output = live_output
        self._while_waiting = while_waiting
        self._is_forking = False

    @property
    def has_news(self) -> bool:
        return any(member.has_events for member in self._host.members.values())

    def begin(self) -> None:
        orders: RankOrders = self._request.orders
        self._folder.mkdir(parents=True)
        for rank in orders.ranks:
            prefix = f"[rank {rank}] " if self._live_output else None
            log = self._folder / f"{rank}.log"
            self._host.members[rank] = RemoteMember(self._host.link, rank, log, prefix)
        self._is_forking = True
        self._host.ask(self._request)

    def members(self) -> Sequence[RemoteMember]:
        members = list(self._host.members.values())
        done = self._host.answer(self._while_waiting)
        self._is_forking = False
        if done and done.problem:
            raise InfrastructureFailure(f"on {self._host.name}: {done.problem}", done.component)
        for member, pid in zip(members, done.pids if done else (), strict=False):
            member.pid = pid
        self.shared_gpu_note = done.shared_gpu_note if done else None
        return members

    def filenos(self) -> list[int]:
        return [self._host.link.fileno()]

    def read(self, readable: Collection[int]) -> None:
        self._host.read()

    def close(self) -> None:
        self._host.ask(messages.EndRanks())
        if not self._is_forking:  # Else the run is over, and the agent may still wait for GPUs.
            self._host.answer()
        while self._host.members:
            self._host.members.popitem()[1].close()
        remove_tree(self._folder)


class _JournalCopy:
    """The entries of a rank's journal that have arrived, and have not been read."""

    def __init__(self) -> None:
        self.length = 0
        self._entries: list[int] = []

    def extend(self, entries: Sequence[int]) -> None:
        self._entries += entries
        self.length += len(entries)

    def read(self, start: int, end: int) -> Sequence[int]:
        del self._entries[: start - (self.length - len(self._entries))]
        return self._entries[: end - start]


class RemoteMember(LoggingMember):
    """A member whose host's agent sends on all that it says, records and prints."""

    def __init__(self, link: HostLink, rank: int, log: Path, live_prefix: str | None) -> None:
        self.pid = 0
        self.is_alive = True
        self.journal = _JournalCopy()
        self._link = link
        self._rank = rank
        self._log = log
        self._output = RankOutput(log, live_prefix)
        self._events: collections.deque[object] = collections.deque()
        self._is_stopped = self._is_lost = False
        self._stack = ""

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def take(self, news: messages.RankUpdate) -> None:
        if news.output:
            with contextlib.suppress(OSError), self._log.open("ab") as log:
                log.write(news.output)
        self.journal.extend(news.entries)
        self._is_stopped, self._stack = news.is_stopped, news.stack or self._stack
        self._events += news.events

    def lose(self, reason: str) -> None:
        if self.is_alive and not self._is_lost:
            self._is_lost = True
            self._events.append(events.Lost(reason))

    def fileno(self) -> int | None:
        return None

    def events(self, is_readable: bool) -> Iterator[object]:
        while self._events:
            event = self._events.popleft()
            if self.is_alive:
                self.is_alive = not isinstance(event, events.Exited | events.Lost)
                yield event

    def send(self, command: object) -> None:
        self._link.send(messages.ToRank(self._rank, command))

    def probe(self, command: object) -> None:
        self._link.send(messages.ToRank(self._rank, command, is_probe=True))

    def lend_terminal(self) -> None:
        self.send(commands.GrantTerminal())

    def signal(self, number: int) -> None:
        self._link.send(messages.SignalRank(self._rank, number))

    def is_stopped(self) -> bool:
        return self._is_stopped

    def stack(self) -> str:
        return self._stack

    def close(self) -> None:
        self._output.close()
