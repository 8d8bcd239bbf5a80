"""Further runs of one test, each on new ranks and with a record."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from disttest._diagnosis.failures import UnexpectedPass
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence.finding import Finding, not_checked
from disttest._gang.pool import Pool
from disttest._protocol.commands import TestContext
from disttest._record.entries import Problem
from disttest._record.record import Record
from disttest._record.recorder import RecordTooLarge, Request


class Unjudged(Exception):
    """The end of a comparison that cannot be made. `cause` is the failure of a further run."""

    def __init__(self, problem: Problem, cause: Finding | None = None) -> None:
        self.problem, self.cause = problem, cause

    def finding(self, subject: str, size: int) -> Finding:
        reason, remedy, site = self.problem
        finding = not_checked(subject, tuple(range(size)), site, reason, remedy)
        return dataclasses.replace(finding, traceback=self.cause.traceback if self.cause else None)


class Stopped(Exception):
    """The end of the whole session, in one of the further runs."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Run(NamedTuple):
    """One run of a test."""

    verdict: Verdict
    record: Record

    @property
    def has_passed(self) -> bool:
        """A strict xfail may be meant for what a comparison finds."""
        causes = self.verdict.causes
        is_early = bool(causes) and all(isinstance(each, UnexpectedPass) for each in causes)
        return self.verdict.outcome is Outcome.PASSED or is_early

    @property
    def was_too_large(self) -> bool:
        """Whether it was ended because its record passed a limit."""
        raised = (each for record in self.verdict.records for each in record.raised)
        return any(each.class_name.endswith(RecordTooLarge.__name__) for each in raised)


class Runs:
    """The maker of recorded runs of one test."""

    def __init__(
        self, pool: Pool, run_again: Callable[[int, Path, Sequence[TestContext]], Verdict]
    ) -> None:
        self._pool = pool
        self._run_again = run_again

    def placed(self, request: Request) -> Request:
        """With a folder for the ranks to write in."""
        return dataclasses.replace(request, folder=self._pool.new_test_folder())

    def take(self, request: Request, size: int) -> Record:
        """Loads what the ranks have written, and removes it."""
        record = Record.load([request.file_of(rank) for rank in range(size)])
        self._pool.remove_test_folder(request.folder)
        return record

    def run(
        self,
        size: int,
        request: Request,
        tmp_path: Path | None = None,
        contexts: Sequence[TestContext] = (),
    ) -> Run:
        """A `tmp_path` that is given is left as the test leaves it. Raises Stopped."""
        request, folder = self.placed(request), tmp_path or self._pool.new_test_folder()
        self._pool.is_quiet = True
        try:
            verdict = self._run_again(size, folder, (request, *contexts))
        finally:
            self._pool.is_quiet = False
        if tmp_path is None:
            self._pool.remove_test_folder(folder)
        record = self.take(request, size)
        if verdict.stopper:
            raise Stopped(verdict)
        return Run(verdict, record)
