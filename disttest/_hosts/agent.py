"""The first process of each host but the first: it forks that host's ranks, and speaks for them."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from disttest._config.options import LARGEST_WORLD, Options
from disttest._gang.interrupts import Interrupts
from disttest._gang.local_ranks import LocalRanks, RankOrders
from disttest._gang.member import ForkedMember
from disttest._gang.pool import Pool
from disttest._hosts import affinity, joining, messages
from disttest._hosts.cluster import digest_of
from disttest._hosts.job import Job
from disttest._platform import descriptors
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol import commands, events

_TICK = 0.05
_MOST_FILES_NAMED = 3
# Of more output than this between two looks, the middle is left out, as the log would do.
_LARGEST_BURST = 16 * 2**20
_HEAD_OF_A_BURST = 2**16
_NO_DEBUGGER = "disttest: only the ranks on the first host can use the debugger\n"


class Agent:
    """The loop that obeys the controller until the run is over or the link is lost."""

    def __init__(self, config: pytest.Config, options: Options, job: Job) -> None:
        self._job = job
        self._options = options
        self._root = self._their_root = config.rootpath
        self._pool = Pool(config, options, Interrupts(), lambda *_: None)
        self._local: LocalRanks | None = None
        self._ranks: dict[int, _Reporter] = {}

    def serve(self) -> int:
        """Returns the code to exit with."""
        # Under plain pytest they import torch meanwhile.
        zygotes = self._pool.zygotes.for_ranks(self._options, LARGEST_WORLD)
        self._link = link = joining.join(self._job)
        try:
            while True:
                readable = self._wait()
                if (code := joining.follow(self._job, link, self._obey)) is not None:
                    return code
                if self._local is not None:
                    self._local.read(readable)
                    self._forward(readable)
                else:
                    for zygote in zygotes:
                        zygote.read()
        finally:
            link.close()

    def _wait(self) -> set[int]:
        local = self._local
        own = (rank.member.fileno() for rank in self._ranks.values())
        fds = (self._link.fileno(), *own, *(local.filenos() if local else ()))
        seconds = 0 if local and local.has_news else _TICK if local else 1
        return descriptors.readable(fds, seconds)

    def _obey(self, message: object) -> None:
        match message:
            case messages.ToRank(rank, commands.GrantTerminal()):
                self._ranks[rank].refuse_terminal()
            case messages.ToRank(rank, command, is_probe=True):
                self._ranks[rank].member.probe(command)
            case messages.ToRank(rank, command):
                self._ranks[rank].member.send(self._with_own_paths(command))
            case messages.SignalRank(rank, number):
                self._ranks[rank].member.signal(number)
            case messages.UseCpus(cpus):
                affinity.use_cpus(cpus)
            case _:
                try:
                    self._link.send(self._answer(message))
                except InfrastructureFailure as failure:
                    self._link.send(messages.Done(str(failure), failure.component))

    def _answer(self, request: object) -> messages.Done:
        match request:
            case messages.CompareFiles():
                return messages.Done(self._differences(request))
            case messages.FindFile(path, seconds):
                deadline = time.monotonic() + seconds
                while not os.path.exists(path) and time.monotonic() < deadline:
                    time.sleep(_TICK)
                return messages.Done(None if os.path.exists(path) else "not found")
            case messages.ForkRanks(orders, torch_modules, libraries):
                self._pool.zygotes.import_torch_modules(torch_modules)
                self._pool.zygotes.plan.listed = {order.module: order for order in libraries}
                return self._fork(orders)
        local, self._local, self._ranks = self._local, None, {}
        if local is not None:
            local.close()
        return messages.Done()

    def _differences(self, request: messages.CompareFiles) -> str | None:
        self._their_root = request.root
        found = []
        for path, digest in request.digests.items():
            if (own := digest_of(own_path := _moved(path, request.root, self._root))) != digest:
                found.append(f"{own_path} {'differs' if own else 'is missing'}")
        more = len(found) - _MOST_FILES_NAMED
        return ", ".join([*found[:_MOST_FILES_NAMED], *[f"and {more} more"] * (more > 0)]) or None

    def _fork(self, orders: RankOrders) -> messages.Done:
        self._local = local = self._pool.local_ranks(orders, self._pool.new_path("gang"), False)
        local.begin()
        members = local.members()
        self._ranks = {
            rank: _Reporter(rank, member)
            for rank, member in zip(orders.ranks, members, strict=True)
        }
        pids = tuple(member.pid for member in members)
        return messages.Done(pids=pids, shared_gpu_note=local.shared_gpu_note)

    def _forward(self, readable: set[int]) -> None:
        for rank in self._ranks.values():
            said = rank.member.events(rank.member.fileno() in readable)
            if news := rank.news(tuple(map(self._pass_on, said))):
                stack = news.stack.replace(f'"{self._root}/', f'"{self._their_root}/')
                self._link.send(dataclasses.replace(news, stack=stack))

    def _pass_on(self, event: object) -> object:
        if not isinstance(event, events.Finished):
            return event
        self._pool.zygotes.note_imports_of([event.imports])
        collected = {
            key._replace(path=_moved(key.path, self._root, self._their_root)): children
            for key, children in event.collected.items()
        }
        return dataclasses.replace(event, collected=collected)

    def _with_own_paths(self, command: object) -> object:
        def own(key: commands.NodeKey) -> commands.NodeKey:
            return key._replace(path=_moved(key.path, self._their_root, self._root))

        if isinstance(command, commands.Collect):
            return dataclasses.replace(
                command, path=_moved(command.path, self._their_root, self._root)
            )
        if isinstance(command, commands.RunTest):
            successor = command.successor and own(command.successor)
            return dataclasses.replace(command, test=own(command.test), successor=successor)
        return command


class _Reporter:
    """One rank, and how much the controller has been told of it."""

    def __init__(self, rank: int, member: ForkedMember) -> None:
        self.member = member
        self._rank = rank
        self._journal_length = self._log_length = 0
        self._is_stopped = False

    def news(self, said: tuple[object, ...]) -> messages.RankUpdate | None:
        member = self.member
        start, self._journal_length = self._journal_length, member.journal.length
        entries = tuple(member.journal.read(start, self._journal_length))
        was_stopped, self._is_stopped = self._is_stopped, member.is_alive and member.is_stopped()
        output = b"".join(self._new_output())
        if not (said or output or entries or was_stopped != self._is_stopped):
            return None
        stack = "" if member.is_alive else member.stack()
        return messages.RankUpdate(self._rank, output, said, entries, self._is_stopped, stack)

    def refuse_terminal(self) -> None:
        """The debugger meets the end of its input, which fails the test."""
        with open(os.devnull, "rb") as keyboard, self.member.files.log.open("ab", 0) as screen:
            screen.write(_NO_DEBUGGER.encode())
            self.member.lend_terminal((keyboard.fileno(), screen.fileno()))

    def _new_output(self) -> Iterator[bytes]:
        path = self.member.files.log
        start, self._log_length = self._log_length, path.stat().st_size
        if start < self._log_length:
            with path.open("rb") as log:
                log.seek(start)
                if (left_out := self._log_length - start - _LARGEST_BURST - _HEAD_OF_A_BURST) > 0:
                    yield log.read(_HEAD_OF_A_BURST) + f"\n[{left_out} bytes left out]\n".encode()
                    log.seek(left_out, os.SEEK_CUR)
                yield log.read(self._log_length - log.tell())


def _moved(path: Path, old_root: Path, new_root: Path) -> Path:
    """Hosts may keep the project in different places."""
    return new_root / path.relative_to(old_root) if path.is_relative_to(old_root) else path
