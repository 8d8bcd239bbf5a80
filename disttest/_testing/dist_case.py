"""The base class of tests that run on every rank."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

from disttest._config import process_context
from disttest._decorators.arguments import require_plain_function
from disttest._testing.case import TestCase

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclasses.dataclass(frozen=True)
class RankProcess:
    """The process of one rank."""

    rank: int
    pid: int


def _is_supervised() -> bool:
    """False under a runner that would call a test once, in its own process, and report a pass."""
    return "disttest._plugin" in sys.modules


def _refuse_to_run() -> NoReturn:
    raise RuntimeError(
        "this test must run on ranks: run it with `disttest FILE`, with dist_py_test, or with "
        "pytest and the disttest plugin"
    )


class DistTestCase(TestCase):
    """A TestCase whose tests run on every rank of a process group."""

    MANAGER_PROCESS_RANK = -1
    """The `rank` of a process that is in no group, such as that of a single_process test."""
    _disttest_runs_on_ranks = True

    def __init__(self, method_name: str = "runTest", *, methodName: str | None = None) -> None:
        super().__init__(method_name, methodName=methodName)
        method = getattr(self, self._testMethodName, None)
        if method is not None and not _is_supervised():
            setattr(self, self._testMethodName, functools.wraps(method)(lambda: _refuse_to_run()))

    @property
    def rank(self) -> int:
        rank = process_context.current.rank
        return self.MANAGER_PROCESS_RANK if rank is None else rank

    @property
    def processes(self) -> list[RankProcess]:
        """The processes that run this test, in rank order; none outside a rank."""
        return [
            RankProcess(rank, pid) for rank, pid in enumerate(process_context.current.rank_pids)
        ]

    @property
    def world(self) -> process_context.World:
        """What the `world` fixture gives."""
        if process_context.current.world is None:
            _refuse_to_run()
        return process_context.current.world()

    @staticmethod
    def manager_join(fn: Callable[_P, _R]) -> Callable[_P, _R]:
        """Makes any test run on ranks, under the verdict of the supervising process.

        The tests of a DistTestCase do so without it.
        """
        import pytest

        require_plain_function("manager_join", fn)

        @functools.wraps(fn)
        def joined(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if process_context.current.rank is None:
                _refuse_to_run()
            return fn(*args, **kwargs)

        marks = getattr(fn, "pytestmark", [])
        if all(mark.name != "distributed" for mark in marks):
            vars(joined)["pytestmark"] = [*marks, pytest.mark.distributed.mark]
        return joined
