"""Keeps account of a run's imports: for the summary, and to keep them out of a test's time."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

import pytest

from disttest._platform.imports import lookup
from disttest._protocol.imports import Imports
from disttest._report import summary


class ImportTimes:
    """The plugin that knows what the controller, the holders and the ranks have imported."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """Why each rank imports a module for itself."""
        self.uses: dict[str, bool] = {}
        """For each package that a holder had imported, whether any rank has used it."""
        self._once: dict[str, float] = collections.defaultdict(float)
        self._in_ranks: dict[str, float] = collections.defaultdict(float)
        self._has_news = False
        self._before_call = 0.0
        self._in_call = 0.0

    @classmethod
    def of(cls, config: pytest.Config) -> ImportTimes:
        if _KEY not in config.stash:
            config.stash[_KEY] = cls()
            config.pluginmanager.register(config.stash[_KEY])
        return config.stash[_KEY]

    def note_shared(self, seconds: Mapping[str, float]) -> None:
        """The controller and a holder import at the same time, so the slower one counts."""
        for name, value in seconds.items():
            self._once[name] = max(self._once[name], value)
            self._has_news = True

    def note_step(self, ranks: Sequence[Imports]) -> None:
        for imports in ranks:
            self.note_shared(imports.seconds_before_fork)
            for package, is_used in imports.uses.items():
                self.uses[package] = is_used or self.uses.get(package, False)
        slowest = max((each.seconds for each in ranks), key=_total, default={})
        for name, value in slowest.items():
            self._in_ranks[name] += value
            self._has_news = True
        self._in_call += _total(slowest)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Around the start of a gang and the import of its files."""
        began = monotonic()
        try:
            yield
        finally:
            self._before_call += monotonic() - began
            self._in_call = 0.0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A call that has failed is timed in the controller, and any other in a rank.
        if report.when == "call" and (
            report.failed or (report.skipped and hasattr(report, "wasxfail"))
        ):
            report.duration = max(0.0, report.duration - self._before_call - self._in_call)
        elif report.when == "teardown":
            self._before_call = self._in_call = 0.0
            if self._has_news:
                self._has_news = False
                setattr(report, summary.IMPORTS_ATTRIBUTE, self._totals())

    def _totals(self) -> dict[str, tuple[float, str]]:
        reasons = {lookup.package_of(module): why for module, why in self.reasons.items()}
        return {
            name: (self._once.get(name, 0.0) + self._in_ranks.get(name, 0.0), reasons.get(name, ""))
            for name in {*self._once, *self._in_ranks}
        }


def _total(seconds: Mapping[str, float]) -> float:
    return sum(seconds.values())


_KEY = pytest.StashKey[ImportTimes]()
