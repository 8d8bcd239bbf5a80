"""Tells the controller what a rank has had to import, so that later ranks need not."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys
from collections.abc import Generator

import pytest

from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.log import ImportLog, SlowImport
from disttest._platform.imports.observer import ImportObserver
from disttest._protocol import commands, events
from disttest._protocol.imports import Imports, LibraryImport

# A library that is quicker than this is not worth a process that holds it.
_SLOW_SECONDS = 0.03


class NewModules:
    """The modules that have been imported since the last step. Also a plugin of the rank's."""

    def __init__(self, order: commands.Fork) -> None:
        INHERITED.generators.seed_again()
        self._rank = order.rank
        self._reported = len(sys.modules)
        self._log = ImportLog(order.scratch)
        self._unsent: dict[str, list[LibraryImport]] = collections.defaultdict(list)
        self._observer = ImportObserver(on_end=self._note)
        self._observer.install()
        self._seconds_before_call = 0.0

    def added_to(self, result: events.Finished) -> events.Finished:
        seconds = self._observer.seconds
        if len(sys.modules) == self._reported and not (
            seconds or INHERITED.seconds or INHERITED.unsuited
        ):
            return result
        # From the end: a fork copies each page that has a name which it reads.
        count, self._reported = max(0, len(sys.modules) - self._reported), len(sys.modules)
        new = list(itertools.islice(reversed(sys.modules), count))
        imports = Imports(
            # A module is listed after those that it imports, and may only work if it comes first.
            torch_modules=tuple(name for name in new if name.startswith("torch.")),
            seconds=dict(seconds),
            seconds_before_fork=dict(INHERITED.seconds),
            uses=dict(INHERITED.uses),
            unsuited=dict(INHERITED.unsuited),
        )
        for reported in (seconds, INHERITED.seconds):
            reported.clear()
        return dataclasses.replace(result, imports=imports)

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
        times = self._observer.seconds.items()
        seconds = sum(value for name, value in times if name.partition(".")[0] == order.package)
        if seconds > _SLOW_SECONDS:
            for each in self._unsent.pop(order.package):
                self._log.add(SlowImport(self._rank, dataclasses.replace(each, is_late=True)))
