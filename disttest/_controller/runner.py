"""Runs the planned tests of a session. It is loaded only if there are any."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path

import pytest

from disttest._config.options import LARGEST_WORLD, Options
from disttest._controller import expansion, torch_classes
from disttest._controller.attempts import Attempts, Result, TorchCase
from disttest._controller.lookahead import Lookahead
from disttest._controller.plans import PLAN
from disttest._controller.preparation import Preparation
from disttest._controller.reporting import Reporter
from disttest._diagnosis import failures, hangs
from disttest._evidence import wording
from disttest._evidence.records import RankRecord
from disttest._evidence.rows import Row
from disttest._gang.gang import StartedJobs
from disttest._gang.interrupts import INTERRUPTS, Interrupts
from disttest._gang.pool import Pool
from disttest._gang.spec import GangSpec
from disttest._hosts import membership
from disttest._platform import infrastructure, ownership, pytest_private
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol.commands import NodeKey


class Runner:
    """The plugin that takes tests to the ranks, and brings their results back to pytest."""

    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        first_spec: GangSpec,
        children: Mapping[NodeKey, frozenset[str]],
        collection_variables: Mapping[str, str],
    ) -> None:
        self._config = config
        self._options = options
        self._first_spec = first_spec
        self._interrupts = config.stash.setdefault(INTERRUPTS, Interrupts())
        self._pool = Pool(config, options, self._interrupts, self._notify_stuck, self._watch_jobs)
        preparation = Preparation(self._pool, options, children, collection_variables)
        self._attempts = Attempts(self._pool, preparation, options)
        self._reporter = Reporter(config, options)
        self._adopts_torch_cases = False
        self._running = ""
        self._last_ordinary: pytest.Item | None = None
        config.pluginmanager.register(self, "disttest-runner")

    def adopt_torch_cases(self) -> None:
        if not self._adopts_torch_cases:
            from disttest._controller.torch_cases import TorchCases

            self._adopts_torch_cases = True
            cases = TorchCases(
                self._run_torch_case, self._reporter, self._options, self._first_spec
            )
            self._config.pluginmanager.register(cases)

    def prepare(self, items: Sequence[pytest.Item]) -> None:
        lookahead = Lookahead(items, is_certain=not hasattr(self._config, "workerinput"))
        self._attempts.lookahead = lookahead
        for path in lookahead.tests_in_file:
            ownership.note_test_file(path)
        try:
            infrastructure.require_package("psutil", "psutil")
            self._check_backends(items)
            planned = _on_ranks(items)
            torchs = [item for item in items if self._is_torch_case(item)]
            if planned or torchs:
                self._check_job(lookahead.tests_in_file)
                sizes = (spec.members for item in planned for spec in item.stash[PLAN].specs)
                ranks = LARGEST_WORLD if torchs else max(sizes)
                self._pool.zygotes.prepare_for(planned + torchs, self._options, ranks)
        except InfrastructureFailure as failure:
            self._reporter.stop(failure)

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hooks = item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        with self._interrupts.deferred():
            if item.stash[PLAN].needs_ranks:
                start = time.time()
                result = self._attempts.run(item, nextitem)
                self._conclude(item, result)
                reports = self._reporter.reports(item, result, start)
            else:
                reports = self._reporter.without_ranks(item)
            self._tear_down_local_fixtures(nextitem, reports[-1])
            for report in reports:
                hooks.pytest_runtest_logreport(report=report)
            hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if self._interrupts.reason is not None:
            item.session.shouldstop = self._interrupts.reason

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._running = item.nodeid
        if PLAN not in item.stash:
            self._last_ordinary = item
        try:
            return (yield)
        except InfrastructureFailure as failure:
            self._reporter.stop(failure)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        with contextlib.suppress(InfrastructureFailure), self._interrupts.deferred():
            self._pool.retire()
        for verdict in self._pool.stray_failures:
            self._reporter.report_stray(verdict)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        self._reporter.write_page()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._reporter.name_page(terminalreporter)

    def _is_torch_case(self, item: pytest.Item) -> bool:
        case = getattr(item, "cls", None)
        return self._adopts_torch_cases and torch_classes.runs_its_own_ranks(case)

    def _check_job(self, test_files: Iterable[Path]) -> None:
        if self._pool.cluster is not None:
            self._pool.cluster.compare_files(self._config.rootpath, test_files)
        elif refusal := membership.stray_torchrun():
            raise InfrastructureFailure(refusal, "job")

    def _check_backends(self, items: Sequence[pytest.Item]) -> None:
        """Refuses a backend that the options name and this machine lacks; skips a marker's."""
        items_by_spec = collections.defaultdict(list)
        for item in _on_ranks(items):
            for spec in item.stash[PLAN].specs:
                items_by_spec[spec].append(item)
        backends = self._pool.backends
        for backend in self._options.backends:
            self._refuse_if_unfit(self._first_spec._replace(backend=backend, size=1))
        for spec, alike in items_by_spec.items():
            if self._options.backends:
                self._refuse_if_unfit(spec)
            obstacle = backends.obstacle(spec)
            if obstacle and obstacle.is_unknown:
                raise pytest.UsageError(f"{alike[0].nodeid}: {obstacle.message}")
            if reason := obstacle.message if obstacle else backends.refusal_to_share(spec):
                for item in alike:
                    expansion.amend(item, skip_reason=reason)

    def _refuse_if_unfit(self, spec: GangSpec) -> None:
        if obstacle := self._pool.backends.obstacle(spec):
            if obstacle.is_infrastructure:
                raise InfrastructureFailure(obstacle.message, "gpu")
            raise pytest.UsageError(obstacle.message)

    def _run_torch_case(self, item: pytest.Item, case: TorchCase) -> Result:
        with self._interrupts.deferred():
            result = self._attempts.run_torch_case(item, case)
        self._conclude(item, result)
        return result

    def _conclude(self, item: pytest.Item, result: Result) -> None:
        verdict = result.last_verdict
        if verdict.failed and (
            note := infrastructure.full_folder_note(self._pool.zygotes.scratch.root)
        ):
            result.notes.append(note)
        if isinstance(stopper := verdict.stopper, hangs.Interruption):
            item.session.shouldstop = stopper.reason
        elif isinstance(stopper, failures.HostLost):
            item.session.shouldfail = (
                f"{wording.nodes(stopper.ranks, verdict.rules.nodes)} was lost"
            )
        elif stopper is not None:
            item.session.shouldstop = f"{wording.ranks(stopper.ranks)} ended the run"

    def _watch_jobs(self, folder: Path) -> StartedJobs:
        from disttest._attach.jobs import Jobs
        from disttest._attach.mailbox import Listener, Settings

        settings = Settings(observes=False, sanitizes=False, seed=self._options.seed)
        return Jobs(Listener.create(folder, settings), self._notify_stuck)

    def _notify_stuck(self, records: Sequence[RankRecord], rows: Sequence[Row]) -> None:
        self._reporter.notify_stuck(self._running, records, rows)

    def _tear_down_local_fixtures(
        self, nextitem: pytest.Item | None, teardown: pytest.TestReport
    ) -> None:
        """An ordinary test before this one has left its wider fixtures to be finished now."""
        if (last := self._last_ordinary) is None:
            return
        call = pytest.CallInfo.from_call(
            lambda: pytest_private.tear_down(last, nextitem), "teardown"
        )
        if call.excinfo is not None and not teardown.failed:
            teardown.outcome, teardown.longrepr = "failed", last.repr_failure(call.excinfo)


def _on_ranks(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    return [item for item in items if PLAN in item.stash and item.stash[PLAN].needs_ranks]
