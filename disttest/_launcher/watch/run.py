"""What a controller does under `--watch` that it does not do otherwise."""

from __future__ import annotations

import os
import signal
from collections.abc import Generator

import pytest

from disttest._gang.import_times import ImportTimes
from disttest._launcher.watch import messages
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.refusals import Refusals
from disttest._protocol.channel import Channel
from disttest._protocol.imports import LibraryImport
from disttest._zygote.client import ZYGOTE


class WatchedRun:
    """The plugin that puts the last failures first, and reports to the supervisor."""

    def __init__(
        self, config: pytest.Config, order: messages.Run, channel: Channel, refusals: Refusals
    ) -> None:
        self._config = config
        self._failed = order.failed
        self._channel = channel
        self._refusals = refusals
        self._refused_before = refusals.read().keys()
        self._held = {name for name, package in INHERITED.packages.items() if package.can_hide}
        self._times = ImportTimes.of(config)
        self._failing: set[str] = set()
        self._is_void = False
        signal.signal(messages.START_OVER_SIGNAL, lambda *_: self._give_up())

    def report(self, exit_code: int) -> None:
        libraries = dict(self._times.libraries)
        zygote = self._config.stash[ZYGOTE]
        for order in (*zygote.libraries.values(), *map(LibraryImport, zygote.imported)):
            libraries.setdefault(order.module, order)
        asked = (order.package for order in libraries.values())
        unused = frozenset(self._held.difference(INHERITED.taken, self._times.taken, asked))
        self._channel.send(
            messages.RunResult(exit_code, tuple(libraries.values()), unused, self._unsuited())
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        result = yield
        items.sort(key=lambda item: item.nodeid not in self._failed)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        self._check_libraries()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._check_libraries()
        nodeid = report.nodeid
        if report.failed:
            self._failing.add(nodeid)
        if report.when == "teardown" and not self._is_void:
            has_failed = nodeid in self._failing
            if has_failed != (nodeid in self._failed):
                self._channel.send(messages.CaseOutcome(nodeid, has_failed))

    def _unsuited(self) -> tuple[str, ...]:
        reasons = self._refusals.read().items()
        return tuple(f"{name} {why}" for name, why in reasons if name not in self._refused_before)

    def _check_libraries(self) -> None:
        if not self._is_void and INHERITED.packages and self._unsuited():
            self._give_up()

    def _give_up(self) -> None:
        """Ends as if interrupted, so that fixtures are torn down, but says nothing of it."""
        self._is_void = True
        plugins = self._config.pluginmanager
        if reporter := plugins.get_plugin("terminalreporter"):
            plugins.unregister(reporter)
        os.kill(os.getpid(), signal.SIGTERM)
