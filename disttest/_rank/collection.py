"""Imports a test file only when its first test is due, so that a new gang starts quickly."""

from __future__ import annotations

import collections
import sys
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from disttest import _absl_flags


class LazyCollection:
    """A pytest plugin."""

    def __init__(self, absl_flags: Sequence[str], absl_folder: Path) -> None:
        self.items: dict[str, pytest.Item] = {}
        self.problems: list[tuple[pytest.CollectReport, BaseException | None]] = []
        """The collectors that failed or were skipped."""
        self._absl_flags = absl_flags
        self._absl_folder = absl_folder
        self._files: dict[Path, list[pytest.File]] = collections.defaultdict(list)
        self._children: dict[str, frozenset[str]] = {}
        self._deferring = True

    def collect(self, session: pytest.Session, path: Path) -> dict[str, frozenset[str]]:
        """Returns the ids of the children of each collector in the file."""
        self._deferring = False
        self._children = {}
        if path in self._files:
            self.problems.clear()
        with warnings.catch_warnings(record=True):  # The controller has shown these.
            items = [item for file in self._files[path] for item in session.genitems(file)]
            self.items.update((item.nodeid, item) for item in items)
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=items
            )
        session.items.extend(items)
        self._parse_flags()
        return self._children

    def import_module(self, path: Path) -> object:
        module = next(file for file in self._files[path] if isinstance(file, pytest.Module))
        with warnings.catch_warnings(record=True):
            imported = module.obj
        self._parse_flags()
        return imported

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        # The controller picks the tests, and its node ids have the combination in them.
        paths = (argument.partition("::")[0] for argument in session.config.args)
        session.config.args = list(dict.fromkeys(paths))

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_defer_file(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not self._deferring or not isinstance(collector, pytest.File):
            return None
        if collector not in self._files[collector.path]:
            self._files[collector.path].append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._children[collector.nodeid] = frozenset(node.nodeid for node in report.result)
        if not report.passed:
            excinfo = getattr(getattr(report, "call", None), "excinfo", None)
            self.problems.append((report, excinfo and excinfo.value))
        return report

    def _parse_flags(self) -> None:
        if "absl.flags" in sys.modules:
            _absl_flags.parse(self._absl_flags, self._absl_folder)
