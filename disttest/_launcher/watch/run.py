"""What a controller does under `--watch` that it does not do otherwise."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Generator

import pytest

from disttest._controller.import_relay import ImportRelay
from disttest._gang.zygotes import Zygotes
from disttest._launcher.watch import messages
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol.channel import Channel
from disttest._protocol.imports import ImportPlan


class WatchedRun:
    """The plugin that puts the last failures first, and reports to the supervisor."""

    def __init__(
        self, config: pytest.Config, order: messages.Run, channel: Channel, relay: ImportRelay
    ) -> None:
        self._config = config
        self._failed = order.failed
        self._channel = channel
        self._relay = relay
        self._zygotes = Zygotes.of(config)
        self._known = {each.package for each in order.plan.listed.values()}
        late = (each for orders in order.plan.late.values() for each in orders.values())
        self._late = {each.package for each in late} - self._known
        self._failing: set[str] = set()
        self._is_void = False
        self._outdated: str | None = None
        signal.signal(messages.START_OVER_SIGNAL, lambda *_: self._give_up())

    def report(self, exit_code: int) -> None:
        plan, outdated = self._zygotes.plan, self._outdated or self._unsuited()
        # What a library has done to torch stays, and may be all that decides a test.
        unused = [name for name in self._late if not self._zygotes.times.uses.get(name, True)]
        if outdated:
            plan = ImportPlan(unsuited=plan.unsuited)
        elif unused and exit_code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            plan.late, outdated = {}, f"the tests no longer import {min(unused)}"
        self._channel.send(messages.RunResult(exit_code, plan, outdated))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        result = yield
        items.sort(key=lambda item: item.nodeid not in self._failed)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._outdated = self._unsuited() or self._change_of_imports(not session.testsfailed)
        if self._outdated and not self._is_void:
            self._give_up()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid = report.nodeid
        if report.failed:
            self._failing.add(nodeid)
        if report.when == "teardown" and not self._is_void:
            has_failed = nodeid in self._failing
            if has_failed != (nodeid in self._failed):
                self._channel.send(messages.CaseOutcome(nodeid, has_failed))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if not self._is_void:
            with contextlib.suppress(InfrastructureFailure):
                self._zygotes.hold_for_next_run()

    def _unsuited(self) -> str | None:
        return next((f"{name} {why}" for name, why in INHERITED.unsuited.items()), None)

    def _change_of_imports(self, has_seen_all: bool) -> str | None:
        """The holders have imported the libraries of an earlier run, in that run's order."""
        if has_seen_all and (gone := [name for name, used in INHERITED.uses.items() if not used]):
            return f"the tests no longer import {gone[0]}"
        new = (each for each in self._relay.packages.items() if each[0] not in self._known)
        for name, due in (*zip(INHERITED.taken, INHERITED.uses, strict=False), *new):
            if due not in (name, None):
                return f"the tests now import {name} before {due}"
        return None

    def _give_up(self) -> None:
        """Ends as if interrupted, so that fixtures are torn down, but says nothing of it."""
        self._is_void = True
        plugins = self._config.pluginmanager
        if reporter := plugins.get_plugin("terminalreporter"):
            plugins.unregister(reporter)
        os.kill(os.getpid(), signal.SIGTERM)
