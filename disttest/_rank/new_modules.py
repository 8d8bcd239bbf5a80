"""Tells the controller what a rank has had to import, so that later ranks need not."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Generator

import pytest

from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.observer import ImportObserver
from disttest._platform.imports.pending import PendingImports
from disttest._protocol import events
from disttest._protocol.imports import Imports, LibraryImport
from disttest._rank.options import SCRATCH

# A library that is quicker than this is not worth a process that holds it.
_SLOW_SECONDS = 0.03


class NewModules:
    """The modules that have been imported since the last step. Also a plugin of the rank's."""

    def __init__(self) -> None:
        self._reported = len(sys.modules)
        self._pending: PendingImports | None = None
        self._unsent: dict[str, list[LibraryImport]] = collections.defaultdict(list)
        self._observer = ImportObserver(on_end=self._note)
        self._observer.install()
        self._seconds_before_call = 0.0

    def added_to(self, result: events.Finished) -> events.Finished:
        INHERITED.can_start_over = False
        seconds = self._observer.seconds
        if len(sys.modules) == self._reported and not (
            seconds or INHERITED.seconds or INHERITED.unsuited
        ):
            return result
        names = list(sys.modules)
        new, self._reported = names[self._reported :], len(names)
        imports = Imports(
            # A module is listed after those that it imports, and may only work if it comes first.
            torch_modules=tuple(name for name in reversed(new) if name.startswith("torch.")),
            seconds=dict(seconds),
            seconds_before_fork=dict(INHERITED.seconds),
            taken=tuple(INHERITED.taken),
            unsuited=dict(INHERITED.unsuited),
        )
        for reported in (seconds, INHERITED.seconds, INHERITED.taken, INHERITED.unsuited):
            reported.clear()
        return dataclasses.replace(result, imports=imports)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._pending = PendingImports(config.stash[SCRATCH])
        self._send_slow()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """An import is not part of the call that happens to be the first to need it."""
        report = yield
        total = self._observer.total_seconds
        if call.when == "call":
            report.duration = max(0.0, report.duration - (total - self._seconds_before_call))
        self._seconds_before_call = total
        return report

    def _note(self, order: LibraryImport) -> None:
        self._unsent[order.package].append(order)
        self._send_slow()

    def _send_slow(self) -> None:
        for package in list(self._unsent):
            times = self._observer.seconds.items()
            seconds = sum(value for name, value in times if name.partition(".")[0] == package)
            if self._pending and seconds > _SLOW_SECONDS:
                for order in self._unsent.pop(package):
                    self._pending.add(order)
