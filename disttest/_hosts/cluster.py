"""The hosts of a job, as the first one sees them."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import secrets
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from disttest._gang.local_ranks import RankOrders
from disttest._gang.pool import Pool
from disttest._hosts import affinity, membership, messages
from disttest._hosts.job import Job, JobError
from disttest._hosts.remote_ranks import RemoteHost, RemoteRanks
from disttest._hosts.rendezvous import Rendezvous
from disttest._platform import ownership
from disttest._platform.imports import lookup
from disttest._platform.infrastructure import InfrastructureFailure

_FAREWELL_LIMIT = 10.0


class Cluster:
    """The job's other processes. Each host's first is its agent, and the rest only stand by."""

    def __init__(self, job: Job) -> None:
        self.places: tuple[int, ...] = ()
        """How many processes each host has, and so how many ranks it can take."""
        self.names: tuple[str, ...] = ()
        self.others: list[RemoteHost] = []
        self.failure: str | None = None
        """Why the run could not be made, for the other hosts to say too."""
        self._job = job
        self._rendezvous = Rendezvous(job)

    @property
    def address(self) -> str:
        return self._rendezvous.address

    def gather(self) -> None:
        own = membership.hello(self._job)
        self._rendezvous.gather()
        peers = self._rendezvous.peers
        everyone = [own, *(peer.hello for peer in peers)]
        counts = collections.Counter(hello.node for hello in everyone)
        agents = sorted(
            (peer for peer in peers if not peer.hello.local_rank), key=lambda peer: peer.hello.node
        )
        hellos = [own, *(agent.hello for agent in agents)]
        if sorted(hello.node for hello in hellos) != sorted(counts):
            raise JobError("each node of the job must have one process whose local rank is 0")
        self.places = tuple(counts[hello.node] for hello in hellos)
        self.names = tuple(hello.host for hello in hellos)
        for node, (hello, link) in enumerate(agents, 1):
            self.others.append(host := RemoteHost(link, f"node {node} ({hello.host})"))
            for name, version in own.versions.items():
                if (theirs := hello.versions.get(name)) != version:
                    raise JobError(
                        f"{host.name} has {name} {theirs}, but node 0 ({own.host}) has {name} "
                        f"{version}. Install the same on every host"
                    )
        cpus: dict[int, frozenset[int]] = collections.defaultdict(frozenset)
        for hello in everyone:
            cpus[hello.node] |= hello.cpus
        affinity.use_cpus(cpus[own.node])
        for hello, link in agents:
            link.send(messages.UseCpus(cpus[hello.node]))

    def ranks(self, pool: Pool, orders: RankOrders, folder: Path) -> list[RemoteRanks]:
        modules = tuple(pool.zygotes.torch_modules)
        listed = map(pool.zygotes.in_rank, pool.zygotes.plan.listed.values())
        # Another host may keep its packages elsewhere.
        libraries = tuple(dataclasses.replace(each, search_path=()) for each in listed)
        return [
            RemoteRanks(
                host,
                # Its data files would stay on that host.
                messages.ForkRanks(
                    dataclasses.replace(orders, node=node, coverage=None), modules, libraries
                ),
                folder / f"node-{node}",
                pool.has_live_output,
                functools.partial(pool.stop_if_interrupted, f"the ranks of {host.name}"),
            )
            for node, host in enumerate(self.others[: len(orders.spec.layout) - 1], 1)
        ]

    def compare_files(self, root: Path, tests: Iterable[Path]) -> None:
        """Those of the tests, and all of the project's own that listing them has imported."""
        names = map(lookup.file_of, list(sys.modules.values()))
        imported = (Path(name) for name in names if name and ownership.is_user(name))
        paths = {*tests, *(path for path in imported if path.is_relative_to(root))}
        request = messages.CompareFiles(root, {path: digest_of(path) for path in sorted(paths)})
        for host, problem in self._ask_all(request):
            self.failure = f"{host.name} has other test files: {problem}. Give all hosts the same"
            raise InfrastructureFailure(self.failure, "job")

    def hosts_without(self, folder: Path, seconds: float) -> list[str]:
        """Those that do not see what is written to the folder within that time."""
        sign = folder / f"seen-by-all-{secrets.token_hex(8)}"
        sign.touch()
        return [host.name for host, _ in self._ask_all(messages.FindFile(sign, seconds))]

    def loss_beyond(self, nodes: int) -> str | None:
        """The loss of a host that is not among the first that many."""
        lost = (host for host in self.others[max(nodes, 1) - 1 :] if host.link.loss)
        return next((f"{host.name} was lost ({host.link.loss})" for host in lost), None)

    def dismiss(self, code: int) -> None:
        peers = []
        for hello, link in self._rendezvous.peers:
            list(link.drain())
            # Once for each host, unless its first process may not be there to say it.
            says_why = not hello.local_rank or not self.places
            peers.append(peer := RemoteHost(link, ""))
            peer.ask(messages.Exit(code, self.failure if says_why else None))
        deadline = time.monotonic() + _FAREWELL_LIMIT

        def give_up_in_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        with contextlib.suppress(TimeoutError):
            for peer in peers:
                peer.answer(give_up_in_time)
        for peer in peers:
            peer.link.close()

    def _ask_all(self, request: object) -> list[tuple[RemoteHost, str]]:
        """The hosts that have a problem with it. A lost one fails the first test instead."""
        for host in self.others:
            host.ask(request)
        answers = [(host, host.answer()) for host in self.others]
        return [(host, done.problem) for host, done in answers if done and done.problem]


def digest_of(path: Path) -> str:
    """Empty for a file that cannot be read."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""
