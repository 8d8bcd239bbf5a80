"""A rank's part in a test of torch's MultiProcessTestCase or MultiProcContinuousTest."""

from __future__ import annotations

import functools
import multiprocessing
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from disttest._config import process_context
from disttest._platform import frames
from disttest._protocol import commands
from disttest._rank.collection import LazyCollection
from disttest._rank.outcomes import SKIPS, Outcomes
from disttest._torch import harness, hooks

__tracebackhide__ = True


class _SilentParent:
    """A stand-in for the pipe to torch's supervisor. The controller is told more anyway."""

    closed = False

    def __init__(self) -> None:
        self._never_readable, self._held_open = os.pipe()

    def fileno(self) -> int:
        return self._never_readable

    def send(self, message: object) -> None:
        pass

    def close(self) -> None:
        self.closed = True


class TorchCaseWorker:
    """What torch's harness does in each process that it spawns."""

    def __init__(
        self, collection: LazyCollection, outcomes: Outcomes, order: commands.Fork
    ) -> None:
        self._collection = collection
        self._outcomes = outcomes
        self._order = order
        self._has_told = False
        self.lasting_group: dist.ProcessGroup | None = None
        """That of a MultiProcContinuousTest."""
        self.is_spent = False
        """A rank of a MultiProcessTestCase exits after its one test."""

    def run(self, command: commands.RunTorchCase) -> int | None:
        """Returns the code given to sys.exit, unless that only repeats the test's outcome."""
        seen: list[warnings.WarningMessage] = []
        try:
            with warnings.catch_warnings(record=True) as seen:
                return self._run(command)
        finally:
            for warning in seen:
                self._outcomes.pytest_warning_recorded(warning)

    def _run(self, command: commands.RunTorchCase) -> int | None:
        module = self._collection.import_module(command.path)
        case: Any = functools.reduce(getattr, command.class_names, module)
        # As in the processes that torch spawns. These tests may start processes of their own.
        multiprocessing.set_start_method("spawn", force=True)
        process_context.current.rank = None
        self._has_told = False
        try:
            if issubclass(case, harness.module().MultiProcessTestCase):
                self.is_spent = True
                self._run_once(case, command)
            else:
                self._run_in_lasting_group(case, command)
        except SKIPS as skip:
            self._skip(skip, str(skip))
        except SystemExit as leaving:
            if self._has_told:
                return None
            if (reason := harness.skip_reason(leaving.code)) is None:
                if not self.is_spent:
                    raise
                return leaving.code if isinstance(leaving.code, int | None) else 1
            self._skip(leaving, reason)
        return None

    def _run_once(self, case: Any, command: commands.RunTorchCase) -> None:
        # torch turns the test's exception into text and an exit code, so take it on the way.
        join_or_run = case.join_or_run
        case.join_or_run = lambda instance, test: join_or_run(instance, self._telling(test))
        hooks.RUN_IN_PROCESS.of(case)(
            self._order.rank,
            command.method,
            command.store_file,
            _SilentParent(),
            **command.keywords,
        )

    def _run_in_lasting_group(self, case: Any, command: commands.RunTorchCase) -> None:
        if self.lasting_group is None:
            case.rank, case.world_size = self._order.rank, self._order.size
            hooks.INIT_GROUP.of(case)(case.rank, case.world_size, command.store_file)
            self.lasting_group = dist.group.WORLD
        hooks.RUN_BY_ID.of(case)(command.method)

    def _telling(self, test: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(test)
        def run_and_tell() -> None:
            try:
                test()
            except SKIPS as skip:
                self._skip(skip, str(skip))
                raise
            except Exception as error:
                self._has_told = True
                self._outcomes.raised(error, "call")
                raise

        return run_and_tell

    def _skip(self, error: BaseException, reason: str) -> None:
        if not self._has_told:
            self._has_told = True
            self._outcomes.skipped(reason, frames.site_of_exception(error))
