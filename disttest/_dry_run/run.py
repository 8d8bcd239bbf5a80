"""Gives each rank of a test its turn, on as many fork servers as there are cores."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import os
import types
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from disttest import _backends
from disttest._diagnosis.verdict import Verdict
from disttest._dry_run import notes as words
from disttest._dry_run.fork_client import ForkClient
from disttest._dry_run.messages import VARIABLES, ForkServerSettings
from disttest._dry_run.progress import Progress
from disttest._dry_run.rank_run import RankPlan, RankRun
from disttest._dry_run.results import Results
from disttest._evidence.records import Rules
from disttest._gang.gang import LEAST_START_TIMEOUT, LIVE_OUTPUT_INTERVAL
from disttest._gang.held_store import HeldStore
from disttest._gang.pool import Pool
from disttest._gang.spec import GangSpec
from disttest._platform import descriptors, infrastructure, ownership
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands
from disttest._protocol.places import reported_nodes

_TICK = 0.25
# With so many ranks still to fork, a server starts again, with its first rank's imports.
_WORTH_RENEWING = 6
_WORTH_WARMING = 16


class DryResult(NamedTuple):
    """What a dry run came to."""

    verdict: Verdict
    reached_test: bool
    notes: list[str]


@dataclasses.dataclass(eq=False)
class _Worker:
    """A fork server, and what it is doing."""

    zygote: int
    server: ForkClient
    waited: float = 0.0
    """For how long its fork server has not been fit to fork."""
    is_renewed: bool = False
    run: RankRun | None = None
    holdings: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class DryRun:
    """The owner of the fork servers, the folders and the results of one test at one world size."""

    def __init__(
        self,
        pool: Pool,
        item: pytest.Item,
        spec: GangSpec,
        test: commands.RunTest,
        rules: Rules,
        case_timeout: float,
    ) -> None:
        self._pool = pool
        self._clock = pool.context.clock
        self._item = item
        self._spec = spec
        self._folder = pool.new_path("dry-run")
        self._server_numbers = itertools.count()
        self._shares_start_up = not _has_users_plugins(item.config)
        self._rules = dataclasses.replace(rules, nodes=reported_nodes(spec.layout), is_dry_run=True)
        start = commands.Start(
            pids=(),
            backend=spec.backend,
            torch_backend=_backends.DRY_RUN.name if spec.init else None,
            store_file=None,
            held_port=None,
            observes=True,
            sanitizes=spec.sanitize,
        )
        self._plan = RankPlan(start, test, rules, case_timeout)
        self._workers: list[_Worker] = []

    def run(self) -> DryResult:
        self._pool.retire()  # The sweep at the end would take a live gang with it.
        infrastructure.require_room(self._folder.parent)
        spec, progress = self._spec, Progress(self._item, self._spec.size, self._clock)
        with contextlib.ExitStack() as holdings:
            try:
                self._folder.mkdir()
                holdings.callback(remove_tree, self._folder)
                results = Results(spec.size, self._plan.test.test, self._rules, self._folder)
                holdings.callback(results.close)
                holdings.callback(progress.end)
                with self._servers():
                    while self._advance(results):
                        progress.show(results.ranks_run)
            except OSError as error:
                raise infrastructure.InfrastructureFailure.of(error, "run the ranks") from None
            verdict = results.verdict(self._stop_if_interrupted)
        self._pool.zygotes.note_imports_of([])  # Later ranks tell of imports only in the log.
        notes = words.notes(verdict, results.chosen, results.outputs_left_out)
        return DryResult(verdict, results.reached_test, notes)

    @contextlib.contextmanager
    def _servers(self) -> Iterator[None]:
        spec = self._spec
        with contextlib.ExitStack() as holdings:
            store = HeldStore()  # Only so that MASTER_PORT names a port that is nobody else's.
            holdings.callback(store.close)
            orders = self._pool.orders(spec, store)
            self._local = self._pool.local_ranks(orders, self._folder, live_output=False)
            holdings.callback(self._close_workers)
            for zygote in self._local.zygotes:
                holdings.callback(zygote.sweep)
            # As in a gang, the ranks come from the zygotes in turn.
            count = len(self._local.zygotes)
            self._to_come = [collections.deque(range(at, spec.size, count)) for at in range(count)]
            servers = min(spec.size, max(count, len(os.sched_getaffinity(0))))
            infrastructure.require_open_files(servers)
            for at in range(count):  # Their holders import at the same time.
                self._server_order(at)
            for at in range(servers):
                self._workers.append(
                    _Worker(at % count, self._new_server(at % count, ForkServerSettings()))
                )
            yield

    def _close_workers(self) -> None:
        for worker in self._workers:
            worker.holdings.close()
            worker.server.close()

    def _new_server(self, zygote: int, settings: ForkServerSettings) -> ForkClient:
        settings = dataclasses.replace(settings, shares_start_up=self._shares_start_up)
        files = commands.RankFiles(self._folder / f"server-{next(self._server_numbers)}")
        order = dataclasses.replace(self._server_order(zygote), files=files)
        return ForkClient(self._local.zygote_of(order), order, settings)

    def _server_order(self, zygote: int) -> commands.Fork:
        """That of the zygote's first rank, with a holder that can serve the rest too."""
        order = self._local.order_for(zygote)
        variables = {**order.holder.variables, **VARIABLES}
        shared = dataclasses.replace(order.holder, variables=variables, is_shared=True)
        return self._local.with_libraries(dataclasses.replace(order, holder=shared))

    def _advance(self, results: Results) -> bool:
        """Waits for news, and acts on it. Returns whether any rank is still to run, or running."""
        before = self._clock()
        readable = self._wait()
        waited = min(self._clock() - before, 2 * _TICK)  # More is time spent suspended.
        self._local.read(readable)
        for worker in self._workers:
            if worker.server.fileno() in readable:
                worker.server.read()
            self._check_server(worker, waited if not readable else 0.0)
            if run := worker.run:
                run.advance(run.member.fileno() in readable)
                if run.is_over:
                    self._end_rank(worker, run, results)
            to_come = self._to_come[worker.zygote]
            if (
                worker.run is None
                and worker.server.is_ready
                and to_come
                and not results.is_given_up
            ):
                self._begin_rank(worker, to_come.popleft())
        if any(worker.run for worker in self._workers):
            return True
        if results.is_given_up or not any(self._to_come):
            return False
        self._stop_if_interrupted()
        return True

    def _wait(self) -> set[int]:
        runs = [worker.run for worker in self._workers if worker.run]
        longest = LIVE_OUTPUT_INTERVAL if self._pool.has_live_output else _TICK
        servers = (worker.server.fileno() for worker in self._workers)
        fds = (*servers, *self._local.filenos(), *(run.member.fileno() for run in runs))
        timeout = min([longest, *(run.longest_wait for run in runs)])
        return descriptors.readable(fds, timeout)

    def _check_server(self, worker: _Worker, waited: float) -> None:
        server = worker.server
        if server.has_ended and not server.is_ready and server.settings.shares_start_up:
            self._shares_start_up = False
            self._replace_server(worker, server.settings)
        elif server.has_ended:
            self._stop_if_interrupted()
            raise server.failure("was killed; the machine may be out of memory")
        elif waited:
            worker.waited = (
                worker.waited + waited if not server.is_ready or server.is_stopped() else 0.0
            )
            if worker.waited > max(self._plan.case_timeout, LEAST_START_TIMEOUT):
                raise server.failure("does not answer")

    def _replace_server(self, worker: _Worker, settings: ForkServerSettings) -> None:
        worker.server.close()
        worker.server, worker.waited = self._new_server(worker.zygote, settings), 0.0

    def _begin_rank(self, worker: _Worker, rank: int) -> None:
        order = self._local.order_for(rank)
        order = dataclasses.replace(order, reports_imports=not worker.is_renewed)
        # Each rank has folders of its own, since what is in them would depend on who ran first.
        test = dataclasses.replace(self._plan.test, tmp_path=self._pool.new_path("test"))
        nodes = order.scratch / commands.nodes_folder_name(test.tmp_path)
        for folder in (test.tmp_path, nodes, order.files.folder):
            worker.holdings.callback(remove_tree, folder)
        member = worker.server.fork(
            order, f"[rank {rank}] " if self._pool.has_live_output else None
        )
        worker.holdings.callback(member.close)
        plan = dataclasses.replace(self._plan, test=test)
        worker.run = RankRun(rank, member, plan, self._pool.context)

    def _end_rank(self, worker: _Worker, run: RankRun, results: Results) -> None:
        results.add(run)
        worker.run = None
        worker.holdings.close()
        if worker.is_renewed:
            return
        worker.is_renewed = True
        for verdict in run.verdicts:
            self._pool.zygotes.note_imports(verdict)
        share = sum(map(len, self._to_come)) // len(self._workers)
        if share >= _WORTH_RENEWING and not results.is_given_up:
            self._pool.zygotes.import_torch_modules(())
            self._replace_server(
                worker, ForkServerSettings(warms_up=share >= _WORTH_WARMING, shapes=run.shapes)
            )

    def _stop_if_interrupted(self) -> None:
        """For the moments at which no rank is there to be reported on."""
        if reason := self._pool.context.interruption():
            raise KeyboardInterrupt(f"{reason} during the dry run of {self._item.nodeid}")


def _has_users_plugins(config: pytest.Config) -> bool:
    """A conftest may do anything when pytest starts, and something else on each rank."""
    modules = (
        each for each in config.pluginmanager.get_plugins() if type(each) is types.ModuleType
    )
    return any(ownership.is_user(vars(module).get("__file__") or "<") for module in modules)
