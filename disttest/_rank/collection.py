"""Imports only the test files that the controller names, so that a new gang starts quickly."""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
import warnings
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from types import FunctionType

import pytest

from disttest._config import absl_flags
from disttest._platform import ownership, pytest_private
from disttest._platform.imports import garbage
from disttest._platform.imports.inherited import INHERITED
from disttest._protocol.commands import NodeKey

_MANY_ITEMS = 1000


class _NoItemsYet(Exception):
    """The way out of pytest's own collection, before any hook is shown an empty list."""


class _Selection:
    """The plugin that spares a gang the making of items for tests that it will never get to."""

    def __init__(self, nodeids: Iterable[str]) -> None:
        self._ids_by_name: dict[str, set[str]] = collections.defaultdict(set)
        for nodeid in nodeids:
            names, _, parameters = nodeid.partition("::")[2].partition("[")
            self._ids_by_name[names.rpartition("::")[2]].add(parameters.removesuffix("]"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str, obj: object) -> list[pytest.Item] | None:
        return [] if type(obj) is FunctionType and name not in self._ids_by_name else None

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        with pytest_private.only_parameters(metafunc, self._ids_by_name[metafunc.definition.name]):
            return (yield)


class LazyCollection:
    """The plugin that puts off the import of each file until the controller names it."""

    def __init__(self, absl_flags: Sequence[str], absl_folder: Path) -> None:
        self.items: dict[NodeKey, pytest.Item] = {}
        self.problems: list[tuple[pytest.CollectReport, BaseException | None]] = []
        """Why the file as a whole failed or was skipped."""
        self._absl_flags = absl_flags
        self._absl_folder = absl_folder
        self._files: dict[Path, list[pytest.File]] = collections.defaultdict(list)
        self._children: dict[NodeKey, frozenset[str]] = {}
        self._deferring = True
        self._is_complete = False

    def collect(
        self, session: pytest.Session, path: Path, only: frozenset[str] | None
    ) -> dict[NodeKey, frozenset[str]]:
        """Returns the ids of the children of each collector in the file."""
        ownership.note_test_file(path)
        self._children = {}
        if path in self._files:
            self.problems.clear()
        selection = _Selection(only or ())
        if only is not None:
            session.config.pluginmanager.register(selection)
        # The controller has shown the warnings.
        with warnings.catch_warnings(record=True), garbage.left_for_later(), INHERITED.collecting():
            items = [item for file in self._files[path] for item in session.genitems(file)]
        if only is not None:
            session.config.pluginmanager.unregister(selection)
        if only is not None or len(items) > _MANY_ITEMS:
            gc.freeze()  # Or each collection of garbage would visit all that a large file has made.
        self.items.update((NodeKey(path, item.nodeid), item) for item in items)
        session.items.extend(items)
        self._parse_flags()
        return self._children

    def complete(self, session: pytest.Session) -> None:
        """Lets conftests see the items, once, before the first test."""
        if not self._is_complete:
            self._is_complete = True
            hooks, config = session.config.hook, session.config
            with warnings.catch_warnings(record=True):
                hooks.pytest_collection_modifyitems(
                    session=session, config=config, items=session.items
                )
                hooks.pytest_collection_finish(session=session)

    def import_module(self, path: Path) -> object:
        ownership.note_test_file(path)
        module = next(file for file in self._files[path] if isinstance(file, pytest.Module))
        with warnings.catch_warnings(record=True):
            imported = module.obj
        self._parse_flags()
        return imported

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        # The controller picks the tests, and its node ids have the combination in them.
        paths = (argument.partition("::")[0] for argument in session.config.args)
        session.config.args = list(dict.fromkeys(paths))
        with contextlib.suppress(_NoItemsYet):
            yield
        self._deferring = False
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None]:
        """A conftest's hook may not cope with an empty list, so it waits for `complete`."""
        if self._deferring:
            raise _NoItemsYet
        return (yield)

    pytest_collection_finish = pytest_collection_modifyitems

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
        key = NodeKey(collector.path, collector.nodeid)
        self._children[key] = frozenset(node.nodeid for node in report.result)
        # A class that fails or skips here alone shows as a difference in the children.
        if not report.passed and not isinstance(collector, pytest.Class):
            excinfo = getattr(getattr(report, "call", None), "excinfo", None)
            self.problems.append((report, excinfo and excinfo.value))
        return report

    def _parse_flags(self) -> None:
        if "absl.flags" in sys.modules:
            absl_flags.parse(self._absl_flags, self._absl_folder)
