"""Gets a gang ready for a test: started, and with the test's file imported."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path

import pytest

from disttest._config.options import Options
from disttest._controller.lookahead import Lookahead
from disttest._controller.plans import PLAN
from disttest._diagnosis.divergence import collection_difference
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence.records import Rules
from disttest._gang.gang import LEAST_START_TIMEOUT, Gang
from disttest._gang.pool import Pool
from disttest._gang.spec import GangSpec
from disttest._protocol import commands

# A gang that cannot start is given one more chance, with the next test.
_START_ATTEMPTS = 2
# Failures come in runs, and collecting a whole large suite after each would be slow.
_FILES_AFTER_A_FAILURE = 8
_TESTS_AFTER_A_FAILURE = 64
_LARGE_FILE = 4 * _TESTS_AFTER_A_FAILURE


@dataclasses.dataclass
class SetupFailure:
    """The failure or skip of a start or an import, which keeps tests from running."""

    verdict: Verdict
    reported_under: str | None = None
    """The earlier test that shows it in full."""


class Preparation:
    """What the live gang has collected, and what earlier gangs could not."""

    def __init__(
        self,
        pool: Pool,
        options: Options,
        children: Mapping[commands.NodeKey, frozenset[str]],
        collection_variables: Mapping[str, str],
    ) -> None:
        self.last_gang_broke = False
        self.tests_on_gang = 0
        self._pool = pool
        self._options = options
        self._children = children
        self._collection_variables = collection_variables
        self._collected: dict[Path, frozenset[str] | None] = {}
        self._checked_whole: set[tuple[GangSpec, Path]] = set()
        self._failed_starts: collections.Counter[GangSpec] = collections.Counter()
        self._obstacles: dict[tuple[GangSpec, Path | None], SetupFailure] = {}

    def has_collected(self, item: pytest.Item) -> bool:
        only = self._collected.get(item.path, frozenset())
        return only is None or item.stash[PLAN].nodeid in only

    def gang_for(
        self, spec: GangSpec, item: pytest.Item, lookahead: Lookahead
    ) -> Gang | SetupFailure:
        with self._pool.zygotes.times.preparing():
            return self._gang_for(spec, item, lookahead)

    def start(self, spec: GangSpec) -> Gang | SetupFailure:
        with self._pool.zygotes.times.preparing():
            return self._start(spec)

    def _gang_for(
        self, spec: GangSpec, item: pytest.Item, lookahead: Lookahead
    ) -> Gang | SetupFailure:
        pool, obstacles = self._pool, self._obstacles
        while not (known := obstacles.get((spec, None)) or obstacles.get((spec, item.path))):
            if pool.gang and pool.gang.spec == spec and self.has_collected(item):
                return pool.gang
            started = self._start(spec)
            if isinstance(started, SetupFailure):
                return started
            if stopping := self._collect_ahead(started, item, lookahead):
                return stopping
        if not self.tests_on_gang:
            pool.retire()
        return known

    def _start(self, spec: GangSpec) -> Gang | SetupFailure:
        self._collected, self.tests_on_gang = {}, 0
        verdict = self._pool.start(spec)
        self._pool.zygotes.note_imports(verdict)
        if self.starts_over(verdict):
            return self._start(spec)
        if not verdict.failed and self._pool.gang:
            del self._failed_starts[spec]
            return self._pool.gang
        self._failed_starts[spec] += 1
        obstacle = self._give_up(verdict)
        if self._failed_starts[spec] >= _START_ATTEMPTS:
            self._obstacles[spec, None] = obstacle
        return obstacle

    def _collect_ahead(
        self, gang: Gang, item: pytest.Item, lookahead: Lookahead
    ) -> SetupFailure | None:
        """As in pytest, all files are imported before any fixture can affect an import."""
        most = _FILES_AFTER_A_FAILURE if self.last_gang_broke else None
        for path, tests in lookahead.tests_for_gang(item, most).items():
            key = (gang.spec, path)
            if key in self._obstacles:
                continue
            is_short_lived = self.last_gang_broke or len(tests) <= _TESTS_AFTER_A_FAILURE
            is_large = lookahead.tests_in_file[path] > _LARGE_FILE and key in self._checked_whole
            only = (
                frozenset(tests[:_TESTS_AFTER_A_FAILURE]) if is_short_lived and is_large else None
            )
            verdict = self._collect(gang, path, only)
            if self.starts_over(verdict):
                break
            if verdict.outcome is Outcome.PASSED:
                self._collected[path] = only
                self._checked_whole.add(key)
            elif verdict.outcome is Outcome.SKIPPED:
                self._obstacles[key] = SetupFailure(verdict)
            elif verdict.stopper:
                return self._give_up(verdict)
            else:
                self._obstacles[key] = self._give_up(verdict)
                break
        return None

    def _collect(self, gang: Gang, path: Path, only: frozenset[str] | None) -> Verdict:
        variables = self._collection_variables if gang.spec.single_process else {}
        rules = Rules(
            f"the import of {path.name}", max(self._options.case_timeout, LEAST_START_TIMEOUT)
        )
        verdict = gang.step(commands.Collect(path, variables, only), rules)
        self._pool.zygotes.note_imports(verdict)
        if verdict.outcome is not Outcome.PASSED:
            return verdict
        difference = collection_difference(verdict.records, self._children, path, only)
        return verdict if difference is None else verdict.with_cause(difference)

    def starts_over(self, verdict: Verdict) -> bool:
        """Ends a gang that has inherited an unsuitable library. Its last step does not count."""
        is_void, self._pool.zygotes.is_void = self._pool.zygotes.is_void, False
        if verdict.stopper or not is_void:
            return False
        self._pool.end(is_hurried=True)
        return True

    def _give_up(self, verdict: Verdict) -> SetupFailure:
        ending = self._pool.end(is_hurried=True)
        return SetupFailure(verdict.followed_by(ending) if ending else verdict)
