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
from typing import Any

import pytest

from disttest._config import environment
from disttest._config.options import DEFAULT_TIMEOUT, Options
from disttest._controller import torch_classes
from disttest._controller.interrupts import Interrupts
from disttest._controller.plans import GangSpec, marker_arguments
from disttest._controller.pool import Pool
from disttest._controller.reporting import Reporter
from disttest._diagnosis.records import Rules
from disttest._diagnosis.verdict import Verdict
from disttest._platform import torch_private
from disttest._platform.gpu.leases import LeaseError
from disttest._protocol import commands
from disttest._zygote.client import ZygoteLost

# A class that overrides one of these manages its processes itself, and is left to do so.
_OWN_SUPERVISION = ("_join_processes", "_check_return_codes", "_worker_loop")


@dataclasses.dataclass(frozen=True)
class _Spawn:
    """What processes started at that moment would have been given."""

    size: int
    variables: Mapping[str, str]


class Supervisor:
    """A pytest plugin."""

    def __init__(
        self,
        pool: Pool,
        reporter: Reporter,
        interrupts: Interrupts,
        options: Options,
        spec: GangSpec,
    ) -> None:
        self._pool = pool
        self._reporter = reporter
        self._interrupts = interrupts
        self._options = options
        self._spec = spec
        self._harness = harness = torch_private.test_harness()
        self._item: Any = None
        self._next_class: type | None = None
        self._verdict: Verdict | None = None
        self._spawns: dict[type, _Spawn] = {}
        self._store_file = ""
        if hasattr(harness.MultiProcessTestCase, "_start_processes"):
            self._take_over_per_test_processes(harness.MultiProcessTestCase)
        if hasattr(getattr(harness, "MultiProcContinuousTest", None), "_worker_run_main_wait"):
            self._take_over_lasting_processes(harness.MultiProcContinuousTest)

    @pytest.hookimpl(wrapper=True)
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
            if self._next_class is not self._item.cls:
                self._pool.discard()
                self._pool.release_gpus()
                if "_processes_spawned" in vars(self._item.cls):  # Or a subclass inherits it.
                    self._item.cls._processes_spawned = False
            self._pool.tidy()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        verdict, self._verdict = self._verdict, None
        if verdict is not None:
            report.sections.extend(self._reporter.sections(verdict))
            if report.failed and verdict.causes:
                report.longrepr = self._reporter.explain(item, verdict)
            if verdict.stops_run:
                item.session.shouldstop = verdict.stops_run
        return report

    def _is_ours(self, case: type) -> bool:
        return not any(
            name in vars(base) and base.__module__ != self._harness.__name__
            for base in case.__mro__
            for name in _OWN_SUPERVISION
        )

    def _take_over_per_test_processes(self, base: Any) -> None:
        start_processes, join_processes = base._start_processes, base._join_processes

        def start(case: Any, process_class: object) -> None:
            if self._is_ours(type(case)) and type(case) is getattr(self._item, "cls", None):
                self._spawns[type(case)] = _Spawn(int(case.world_size), dict(os.environ))
            else:
                start_processes(case, process_class)

        def join(case: Any, test: Callable[[], None]) -> None:
            if (spawn := self._spawns.pop(type(case), None)) is None:
                join_processes(case, test)
                return
            rules = Rules(
                exits_after_result=True,
                expected_exit_code=case.special_return_code_checks.get(test),
                allows_any_exit=test in case.skip_return_code_checks,
            )
            self._store_file = case.file_name
            self._run(case, spawn, rules, {"fake_pg": getattr(case, "fake_pg", False)})

        base._start_processes, base._join_processes = start, join

    def _take_over_lasting_processes(self, base: Any) -> None:
        spawn_processes, wrap_test = base._spawn_processes.__func__, base._worker_run_main_wait

        def spawn(case: Any, world_size: int) -> None:
            if not self._is_ours(case):
                spawn_processes(case, world_size)
                return
            case.processes, case.task_queues, case.completion_queues = [], [], []
            case.rdvz_file = str(self._pool.new_folder("unused"))
            self._spawns[case] = _Spawn(int(world_size), dict(os.environ))

        def wrap(case: Any, test: Callable[[], None]) -> Any:
            @functools.wraps(test)
            def run(case: Any) -> None:
                spawned = next(filter(None, map(self._spawns.get, type(case).__mro__)))
                self._run(case, spawned, Rules(), {})

            is_ours = self._is_ours(type(case))
            return types.MethodType(run, case) if is_ours else wrap_test(case, test)

        base._spawn_processes, base._worker_run_main_wait = classmethod(spawn), wrap

    def _run(self, case: Any, spawn: _Spawn, rules: Rules, keywords: Mapping[str, Any]) -> None:
        try:
            with self._interrupts.deferred():
                self._verdict = verdict = self._run_on_gang(case, spawn, rules, keywords)
        except (ZygoteLost, LeaseError) as error:
            pytest.exit(f"infrastructure failure: {error}", pytest.ExitCode.INTERNAL_ERROR)
        if verdict.xfail_reason is not None:
            pytest.xfail(verdict.xfail_reason)
        if verdict.outcome == "failed":
            raise AssertionError(verdict.causes[0].headline())
        if skipped := verdict.records[0].skipped:
            raise unittest.SkipTest(skipped.reason)

    def _run_on_gang(
        self, case: Any, spawn: _Spawn, rules: Rules, keywords: Mapping[str, Any]
    ) -> Verdict:
        pool, item = self._pool, self._item
        is_lasting = not rules.exits_after_result
        if not is_lasting or pool.identity is not type(case):
            verdict = pool.start(self._spec._replace(size=spawn.size), spawn.variables)
            if verdict.outcome == "failed":
                return verdict
            pool.identity = type(case)
            if is_lasting:
                self._store_file = str(pool.new_folder("store"))
        classes = tuple(node.name for node in item.listchain() if isinstance(node, pytest.Class))
        method = case.id().rpartition(".")[2]
        command = commands.RunTorchCase(item.path, classes, method, self._store_file, keywords)
        timeout = self._options.case_timeout
        if timeout == DEFAULT_TIMEOUT:
            timeout = self._harness.get_timeout(case.id())
        given = marker_arguments(item)
        rules = dataclasses.replace(
            rules,
            timeout=given.get("timeout", timeout),
            check_collectives=given.get("check_collectives", True),
        )
        verdict = pool.step(lambda _: command, rules)
        pool.forget_output(verdict)
        if is_lasting and verdict.gang_is_sound and self._next_class is type(case):
            return verdict
        return pool.close(is_lasting and verdict.gang_is_sound, has_fixtures=False) or verdict
