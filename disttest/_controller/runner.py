"""Runs the planned tests of a session. It is loaded only if there are any."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import pytest
from _pytest.junitxml import xml_key

from disttest._config.bazel import BazelEnvironment
from disttest._config.options import Options
from disttest._controller import expansion, import_prediction
from disttest._controller.attempts import Attempts, Result
from disttest._controller.interrupts import INTERRUPTS, Interrupts
from disttest._controller.lookahead import Lookahead
from disttest._controller.plans import PLAN, GangSpec
from disttest._controller.pool import Pool
from disttest._controller.reporting import Reporter
from disttest._platform.gpu.leases import LeaseError
from disttest._protocol.commands import NodeKey
from disttest._report.summary import RETRIES_PROPERTY, SHARED_GPU_PROPERTY
from disttest._zygote.client import ZygoteLost


class Runner:
    """A pytest plugin."""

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
        self._bazel = BazelEnvironment.read()
        self._interrupts = config.stash.setdefault(INTERRUPTS, Interrupts())
        self._pool = Pool(config, options, self._interrupts)
        self._attempts = Attempts(self._pool, options, children, collection_variables)
        self._reporter = Reporter(config, options)
        self._lookahead = Lookahead((), is_certain=False)
        self._adopts_torch_cases = False
        config.pluginmanager.register(self, "disttest-runner")

    def adopt_torch_cases(self) -> None:
        if not self._adopts_torch_cases:
            from disttest._controller.torch_cases import Supervisor

            self._adopts_torch_cases = True
            supervisor = Supervisor(
                self._pool, self._reporter, self._interrupts, self._options, self._first_spec
            )
            self._config.pluginmanager.register(supervisor)

    def prepare(self, items: Sequence[pytest.Item]) -> None:
        """Refuses a backend that the options name and this machine lacks; skips a marker's."""
        self._lookahead = Lookahead(items, is_certain=not hasattr(self._config, "workerinput"))
        items_by_spec = collections.defaultdict(list)
        for item in items:
            if PLAN in item.stash and item.stash[PLAN].needs_ranks:
                items_by_spec[item.stash[PLAN].spec].append(item)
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
        will_run = [i for i in items if PLAN not in i.stash or i.stash[PLAN].needs_ranks]
        if not self._adopts_torch_cases:
            will_run = [item for item in will_run if PLAN in item.stash]
        if will_run:
            self._pool.zygote.import_modules(import_prediction.lazy_imports(will_run))

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hooks = item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        with self._interrupts.deferred():
            if item.stash[PLAN].needs_ranks:
                reports = self._run_on_ranks(item, self._lookahead.next_on_ranks(nextitem))
            else:
                reports = self._reporter.without_ranks(item)
            _tear_down_local_fixtures(item, nextitem, reports[-1])
            for report in reports:
                hooks.pytest_runtest_logreport(report=report)
            hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if self._interrupts.reason is not None:
            item.session.shouldstop = self._interrupts.reason

    def pytest_sessionfinish(self) -> None:
        with contextlib.suppress(ZygoteLost):
            self._pool.discard()
        self._pool.release_gpus()
        with contextlib.suppress(OSError):  # Each failure has said that its logs were not saved.
            self._reporter.artifacts.write_page()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if page := self._reporter.artifacts.page_path:
            terminalreporter.write_line(f"disttest: report in {self._reporter.shown(page)}")

    def _run_on_ranks(
        self, item: pytest.Item, successor: pytest.Item | None
    ) -> list[pytest.TestReport]:
        start = time.time()
        try:
            result = self._attempts.run(item, successor, self._lookahead)
        except (ZygoteLost, LeaseError) as error:
            self._stop_for_infrastructure("launcher", str(error))
        properties = self._annotate(item, result)
        reports = self._reporter.reports(item, result, start)
        reports[-1].user_properties.extend(properties)
        self._pool.tidy()
        if successor is None:
            self._pool.release_gpus()
        if reason := (result.closing or result.verdict).stops_run:
            item.session.shouldstop = reason
        return reports

    def _annotate(self, item: pytest.Item, result: Result) -> list[tuple[str, object]]:
        """Adds to the result's notes, and returns the same as JUnit properties."""
        properties: list[tuple[str, object]] = []
        placement = self._pool.placement
        if placement and placement.note and not item.stash[PLAN].spec.single_process:
            result.notes.append(placement.note)
            properties.append((SHARED_GPU_PROPERTY, placement.note))
        if result.retries:
            has_passed = result.verdict.outcome == "passed" and not result.closing
            tries = len(result.retries) + 1
            text = (
                f"{'passed' if has_passed else 'ended'} on try {tries}, after {result.retries[0]}"
            )
            result.notes.append(text)
            properties.append((RETRIES_PROPERTY, text))
            if has_passed:
                self._bazel.warn(f"Passed on retry: {item.nodeid} {text}")
        return properties

    def _refuse_if_unfit(self, spec: GangSpec) -> None:
        if obstacle := self._pool.backends.obstacle(spec):
            if obstacle.is_infrastructure:
                self._stop_for_infrastructure("gpu", obstacle.message)
            raise pytest.UsageError(obstacle.message)

    def _stop_for_infrastructure(self, component: str, description: str) -> NoReturn:
        self._bazel.blame_infrastructure(component, description)
        message = f"infrastructure failure: {description}"
        if junit := self._config.stash.get(xml_key, None):  # Or its file would show no failure.
            junit.pytest_collectreport(pytest.CollectReport(component, "failed", message, []))
        raise pytest.UsageError(message)


def _tear_down_local_fixtures(
    item: pytest.Item, nextitem: pytest.Item | None, teardown: pytest.TestReport
) -> None:
    """An ordinary test before this one has left its wider fixtures to be finished now."""
    state = item.session._setupstate
    if state.stack:
        call = pytest.CallInfo.from_call(lambda: state.teardown_exact(nextitem), "teardown")
        if call.excinfo is not None and not teardown.failed:
            teardown.outcome, teardown.longrepr = "failed", item.repr_failure(call.excinfo)
