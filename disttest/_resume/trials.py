"""The runs of one check: the whole one, and one from each state of the folder."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic  # By name, or an ordinary test's mock would get the call.
from typing import Protocol

from disttest._diagnosis.verdict import Verdict
from disttest._gang.pool import Pool
from disttest._protocol.commands import TestContext
from disttest._record.perturbation import Perturbation
from disttest._record.recorder import Request
from disttest._record.runs import Run, Runs
from disttest._resume.changes import Store
from disttest._resume.contexts import KeepChanges, KeepTensors
from disttest._resume.folders import FolderState
from disttest._resume.recorded import Recorded

# A further run gets so many times as long as the whole one took, and at least so many seconds.
_SLOWER = 10
_LEAST_TIMEOUT = 60.0
_EMPTY = FolderState(())


class RunAgain(Protocol):
    """Runs the test on new ranks. Before each start, it removes `folder` and calls `prepare`."""

    def __call__(
        self,
        size: int,
        folder: Path,
        contexts: Sequence[TestContext],
        prepare: Callable[[], None],
        timeout: float,
    ) -> Verdict: ...


class Trials:
    """The maker of those runs. All have one `tmp_path`, since a checkpoint may name its own."""

    def __init__(self, pool: Pool, run_again: RunAgain, size: int, may_stop: bool) -> None:
        """`may_stop` lets a record that grows too large end the test."""
        self.size, self.pool = size, pool
        self.folder, self.store = pool.new_test_folder(), Store(pool.new_test_folder())
        self.store.folder.mkdir()
        self._run_again = run_again
        self._request = Request(
            last_values=True, outlasts_optimizer=True, state=True, may_stop=may_stop
        )
        self._tensors = KeepTensors(self.store.folder)
        self._timeout = math.inf

    def close(self) -> None:
        for each in (self.folder, self.store.folder):
            self.pool.remove_test_folder(each)

    def whole(self) -> tuple[Run, Recorded]:
        """The one run whose output is shown as it comes."""
        runs, began = self._runs(_EMPTY), monotonic()
        request = runs.placed(self._request)
        contexts = (request, self._tensors, KeepChanges(self.folder, self.store))
        prepare = functools.partial(_EMPTY.write, self.store, self.folder)
        verdict = self._run_again(self.size, self.folder, contexts, prepare, math.inf)
        self._timeout = max(_LEAST_TIMEOUT, math.ceil(_SLOWER * (monotonic() - began)))
        record = runs.take(request, self.size)
        return Run(verdict, record), self._tensors.take(record)

    def resumed(
        self, size: int, state: FolderState = _EMPTY, perturbation: Perturbation | None = None
    ) -> tuple[Run, Recorded]:
        request = dataclasses.replace(self._request, perturbation=perturbation)
        run = self._runs(state).run(size, request, self.folder, [self._tensors])
        return run, self._tensors.take(run.record)

    def _runs(self, state: FolderState) -> Runs:
        prepare = functools.partial(state.write, self.store, self.folder)
        run_again = functools.partial(self._run_again, prepare=prepare, timeout=self._timeout)
        return Runs(self.pool, run_again)
