"""The controller's part in torch's MultiProcessTestCase and MultiProcContinuousTest.

Their setUp and tearDown run in the controller, as they would in any pytest. Only the methods that
start and join the processes are replaced.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import types
import unittest
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

from disttest._config import environment
from disttest._config.options import DEFAULT_TIMEOUT, Options
from disttest._controller import torch_classes
from disttest._controller.attempts import Result, TorchCase
from disttest._controller.plans import marker_arguments, options_for
from disttest._controller.reporting import Reporter
from disttest._evidence.finding import NOT_CHECKED
from disttest._evidence.records import Rules
from disttest._gang.spec import GangSpec, TorchSpawn
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._protocol import commands
from disttest._torch import harness, hooks
from disttest._torch.hook import Feature, NotChecked

# A class that overrides one of these manages its processes itself, and is left to do so.
_OWN_SUPERVISION = (hooks.JOIN_PROCESSES, hooks.CHECK_EXIT_CODES, hooks.WORKER_LOOP)
_NEVER_STARTED = (
    "{} never started its ranks, so the test did not run. Call self._spawn_processes() in its "
    "setUp, and give it a world_size of 1 or more"
)


class TorchCases:
    """The plugin that hands such a test to the runner, where torch would wait for its processes."""

    def __init__(
        self,
        run: Callable[[pytest.Item, TorchCase], Result],
        reporter: Reporter,
        options: Options,
        spec: GangSpec,
    ) -> None:
        self._run_on_ranks = run
        self._reporter = reporter
        self._options = options
        self._spec = spec
        self._harness = harness.module()
        self._item: Any = None
        self._next_class: type | None = None
        self._result: Result | None = None
        self._failure: InfrastructureFailure | None = None
        self._specs: dict[type, GangSpec] = {}
        rows = [row for row in hooks.TABLE if row.needed_for is Feature.TORCH_CASES]
        if all(row.is_present() for row in rows):
            self._take_over_per_test_processes()
            self._take_over_lasting_processes()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Without the hooks such a test would be left to torch, and no check would see it."""
        is_torchs = torch_classes.runs_its_own_ranks(getattr(item, "cls", None))
        if is_torchs and NOT_CHECKED not in options_for(item, self._options).allow:
            hooks.require(Feature.TORCH_CASES)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if not torch_classes.runs_its_own_ranks(getattr(item, "cls", None)):
            return (yield)
        self._item, self._next_class = item, getattr(nextitem, "cls", None)
        size = os.environ.get("WORLD_SIZE", str(self._spec.size))
        try:
            with environment.variables_set({"WORLD_SIZE": size}):
                return (yield)
        finally:
            is_last = self._next_class is not self._item.cls
            if is_last and hooks.HAS_SPAWNED.name in vars(self._item.cls):
                setattr(self._item.cls, hooks.HAS_SPAWNED.name, False)  # Or a subclass inherits it.
            if self._failure is not None:  # It could not get out through unittest as itself.
                raise self._failure

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        result, self._result = self._result, None
        if result is not None:
            self._reporter.amend(item, report, result)
        return report

    def _is_ours(self, case: type) -> bool:
        return not any(
            row.name in vars(base) and base.__module__ != self._harness.__name__
            for base in case.__mro__
            for row in _OWN_SUPERVISION
        )

    def _note_spawn(self, case: type, size: int) -> None:
        spawn = TorchSpawn(case, tuple(os.environ.items()))
        sanitize = (
            options_for(self._item, self._options) if self._item else self._options
        ).sanitize
        self._specs[case] = self._spec._replace(
            size=int(size), torch_spawn=spawn, sanitize=sanitize
        )

    def _take_over_per_test_processes(self) -> None:
        start_processes, join_processes = hooks.START_PROCESSES.value, hooks.JOIN_PROCESSES.value

        def start(case: Any, process_class: object) -> None:
            if self._is_ours(type(case)) and type(case) is getattr(self._item, "cls", None):
                self._note_spawn(type(case), case.world_size)
            else:
                start_processes(case, process_class)

        def join(case: Any, test: Callable[[], None]) -> None:
            spec = self._specs.pop(type(case), None)
            if not (spec.size if spec else case.processes):
                raise NotChecked(_NEVER_STARTED.format(type(case).__name__))
            if spec is None:
                join_processes(case, test)
                return
            rules = Rules(
                exits_after_result=True,
                expected_exit_code=case.special_return_code_checks.get(test),
                allows_any_exit=test in case.skip_return_code_checks,
            )
            self._run(case, spec, rules, {"fake_pg": getattr(case, "fake_pg", False)})

        hooks.START_PROCESSES.set(start)
        hooks.JOIN_PROCESSES.set(join)

    def _take_over_lasting_processes(self) -> None:
        spawn_processes, wrap_test = hooks.SPAWN_PROCESSES.value.__func__, hooks.WRAP_TEST.value

        def spawn(case: Any, world_size: int) -> None:
            if not self._is_ours(case):
                spawn_processes(case, world_size)
                return
            case.processes, case.task_queues, case.completion_queues = [], [], []
            case.rdvz_file = os.path.join(os.devnull, "unused")  # torch tries to remove it.
            self._note_spawn(case, world_size)

        def wrap(case: Any, test: Callable[[], None]) -> Any:
            @functools.wraps(test)
            def run(case: Any) -> None:
                spec = next(filter(None, map(self._specs.get, type(case).__mro__)))
                self._run(case, spec, Rules(), {})

            is_ours = self._is_ours(type(case))
            return types.MethodType(run, case) if is_ours else wrap_test(case, test)

        hooks.SPAWN_PROCESSES.set(classmethod(spawn))
        hooks.WRAP_TEST.set(wrap)

    def _run(self, case: Any, spec: GangSpec, rules: Rules, keywords: Mapping[str, Any]) -> None:
        try:
            self._result = self._run_on_ranks(
                self._item, self._describe(case, spec, rules, keywords)
            )
        except InfrastructureFailure as failure:
            self._failure = failure
            pytest.exit(str(failure))
        verdict = self._result.last_verdict
        if verdict.xfail_reason is not None:
            pytest.xfail(verdict.xfail_reason)
        if verdict.failed:
            raise AssertionError(verdict.headline)
        if skipped := verdict.records[0].skipped:
            raise unittest.SkipTest(skipped.reason)

    def _describe(
        self, case: Any, spec: GangSpec, rules: Rules, keywords: Mapping[str, Any]
    ) -> TorchCase:
        item, is_lasting = self._item, not rules.exits_after_result
        classes = tuple(node.name for node in item.listchain() if isinstance(node, pytest.Class))
        method = case.id().rpartition(".")[2]

        def command(folder: Path) -> commands.RunTorchCase:
            store = str(folder / "store") if is_lasting else case.file_name
            return commands.RunTorchCase(
                item.path, classes, method, store, keywords, rules.check_collectives
            )

        timeout = self._options.case_timeout
        if timeout == DEFAULT_TIMEOUT:
            timeout = self._harness.get_timeout(case.id())
        given = marker_arguments(item)
        rules = dataclasses.replace(
            rules,
            timeout=given.get("timeout", timeout),
            check_collectives=given.get("check_collectives", True),
            allowed=frozenset(options_for(item, self._options).allow),
        )
        return TorchCase(spec, command, rules, is_lasting and self._next_class is type(case))
