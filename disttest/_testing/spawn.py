"""Runs a function in several new processes, for a test that makes its own group."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import multiprocessing
import os
import pickle
import tempfile
import time
import unittest
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from disttest import errors
from disttest._config import process_context
from disttest._decorators.arguments import require_count, require_plain_function
from disttest._platform import processes
from disttest._testing import spawned_rank
from disttest._testing.ports import reserved_port

_R = TypeVar("_R")

# How long a lost connection waits for its cause: the report or the death of the peer.
_CAUSE_SECONDS = 2.0
_STACK_SECONDS = 0.5
# A child of a rank can hold the rank's pipes open, so only asking shows for sure that it ended.
_LOOK_SECONDS = 0.5


class RankTraceback(Exception):
    """The traceback of a spawned rank, as the cause of what `spawn` raises."""


@dataclasses.dataclass
class _Rank:
    """One spawned process, and what it has reported."""

    number: int
    process: BaseProcess
    reports: Connection
    stack_file: Path
    report: spawned_rank.Report | None = None
    exit_code: int | None = None

    def look(self) -> None:
        # In this order, or a rank that has just reported and left would seem to have left silently.
        self.exit_code = self.process.exitcode
        if not self.reports.closed and self.reports.poll():
            with self.reports, contextlib.suppress(EOFError, OSError):
                self.report = self.reports.recv()

    def failure(self) -> BaseException | None:
        if self.report is not None and self.report.error_text is not None:
            return self._raised(self.report)
        if self.exit_code is None or (self.exit_code == 0 and self.report is not None):
            return None
        cause = processes.describe_exit(self.exit_code)
        if self.exit_code >= 0:
            cause += f" {'before' if self.report is None else 'after'} the function returned"
        return errors.ProcessFailure(self.number, "spawn", cause)

    def _raised(self, report: spawned_rank.Report) -> BaseException:
        error: BaseException = errors.ProcessFailure(self.number, "spawn", report.error_text)
        if report.pickled_error is not None:
            with contextlib.suppress(Exception):  # Not every exception can be rebuilt.
                error = pickle.loads(report.pickled_error)
        error.add_note(f"raised on rank {self.number}")
        error.__cause__ = RankTraceback(f"rank {self.number}\n{report.traceback_text}")
        return error


def spawn(
    func: Callable[..., _R], nprocs: int = 1, *, timeout: float | None = 300, **kwargs: Any
) -> list[_R]:
    """Calls `func(rank, world_size=nprocs, port=port, **kwargs)` in `nprocs` new processes.

    Returns their results in rank order. At the first failure the others are killed, and the cause
    is raised: a DistributedError for a failure of torch's, a death or the timeout, and otherwise
    the function's own exception.
    """
    _check_arguments(func, nprocs, timeout, kwargs)
    with (
        reserved_port() as port,
        tempfile.TemporaryDirectory(prefix="disttest-spawn-") as folder,
        contextlib.ExitStack() as cleanup,
    ):
        arguments = {"world_size": nprocs, "port": port, **kwargs}
        ranks = []
        for number in range(nprocs):
            ranks.append(_start(func, number, arguments, Path(folder, str(number))))
            cleanup.callback(_stop, ranks[-1])
        _supervise(ranks, timeout)
    return _results(ranks)


def _check_arguments(
    func: Callable[..., object], nprocs: int, timeout: float | None, kwargs: dict[str, Any]
) -> None:
    if process_context.current.rank is not None:
        raise errors.ConfigurationError(
            f"spawn was called inside rank {process_context.current.rank}, so every rank would "
            "start processes of its own; mark the test with @pytest.mark.single_process"
        )
    require_plain_function("spawn", func)
    require_count("nprocs", nprocs)
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | None):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}")
    for name in kwargs.keys() & {"world_size", "port"}:
        raise TypeError(f"{name} cannot be given: spawn passes its own to func")
    try:
        signature = inspect.signature(func, follow_wrapped=False)
        signature.bind(0, world_size=nprocs, port=0, **kwargs)
    except TypeError as error:
        raise TypeError(f"func must take (rank, world_size, port, **kwargs): {error}") from None


def _start(
    func: Callable[..., object], number: int, arguments: dict[str, Any], stack_file: Path
) -> _Rank:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(
        target=spawned_rank.main,
        args=(func, number, arguments, writer, str(stack_file)),
        name=f"rank {number}",
    )
    with writer:
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            reader.close()
            raise errors.SerializationError(
                f"spawn cannot send func and its arguments to a new process: {error}; "
                "define func at the top level of a module"
            ) from error
    return _Rank(number, process, reader, stack_file)


def _stop(rank: _Rank) -> None:
    rank.process.kill()
    rank.process.join()
    rank.process.close()
    rank.reports.close()


def _supervise(ranks: list[_Rank], timeout: float | None) -> None:
    """Returns once all ranks have reported no failure and exited."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        for rank in ranks:
            rank.look()
        running = [rank for rank in ranks if rank.exit_code is None]
        failure = _first_cause(ranks)
        out_of_time = time.monotonic() >= deadline
        if failure is not None:
            if out_of_time or not running or not isinstance(failure, errors.CommunicationError):
                raise failure
            deadline = min(deadline, time.monotonic() + _CAUSE_SECONDS)
        elif not running:
            return
        elif out_of_time:
            _raise_if_some_skipped(ranks)
            raise _timed_out(running, timeout)
        pipes = [rank.reports for rank in running if not rank.reports.closed]
        ends = [rank.process.sentinel for rank in running]
        wait([*pipes, *ends], min(_LOOK_SECONDS, deadline - time.monotonic()))


def _first_cause(ranks: list[_Rank]) -> BaseException | None:
    failures = [(rank, failure) for rank in ranks if (failure := rank.failure()) is not None]
    failures.sort(
        key=lambda entry: (
            isinstance(entry[1], errors.CommunicationError),
            entry[0].report.time if entry[0].report else 0,
        )
    )
    if failures and isinstance(failures[0][1], errors.CommunicationError):
        _raise_if_some_skipped(ranks)
    return failures[0][1] if failures else None


def _raise_if_some_skipped(ranks: list[_Rank]) -> None:
    for rank in ranks:
        if rank.report is not None and rank.report.skip_reason is not None:
            cause = f"skipped while other ranks did not: {rank.report.skip_reason}"
            raise errors.ProcessFailure(rank.number, "spawn", cause)


def _timed_out(running: list[_Rank], timeout: float | None) -> errors.OperationTimeout:
    for rank in running:
        if rank.process.pid is not None:
            os.kill(rank.process.pid, spawned_rank.STACK_SIGNAL)
    time.sleep(_STACK_SECONDS)  # faulthandler gives no sign that it has finished.
    error = errors.OperationTimeout("spawn", timeout)
    for rank in running:
        stack = rank.stack_file.read_text("utf-8", "replace") if rank.stack_file.exists() else ""
        error.add_note(f"rank {rank.number} was still running\n{stack or '(it gave no stack)'}")
    return error


def _results(ranks: list[_Rank]) -> list[Any]:
    reports = [rank.report for rank in ranks if rank.report is not None]
    if all(report.skip_reason is not None for report in reports):
        raise unittest.SkipTest(str(reports[0].skip_reason))
    _raise_if_some_skipped(ranks)
    return [pickle.loads(report.pickled_result or b"") for report in reports]
