"""The base class of tests that run on every rank."""

from __future__ import annotations

from disttest import _context
from disttest._testing.case import TestCase


class DistTestCase(TestCase):
    """A TestCase whose tests run on every rank of a process group."""

    MANAGER_PROCESS_RANK = -1
    _disttest_runs_on_ranks = True

    @property
    def rank(self) -> int:
        rank = _context.current.rank
        return self.MANAGER_PROCESS_RANK if rank is None else rank

    @property
    def world(self) -> _context.World:
        if _context.current.world is None:
            raise RuntimeError("this test must run on ranks: use `disttest FILE` or pytest")
        return _context.current.world()
