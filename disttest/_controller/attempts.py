"""Gets one test run on the right gang: through start-up, collection, phases and retries."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path

import pytest

from disttest import _context
from disttest._controller.plans import PLAN, Plan, Shape
from disttest._controller.pool import LEAST_START_TIMEOUT, Pool
from disttest._diagnosis import causes
from disttest._diagnosis.records import Rules
from disttest._diagnosis.verdict import Verdict, failure
from disttest._options import Options
from disttest._protocol import commands
from disttest._zygote.scratch import remove_tree

# A gang that cannot start is given one more chance, with the next test.
_START_ATTEMPTS = 2


@dataclasses.dataclass
class Result:
    verdict: Verdict
    reached_test: bool = True
    closing: Verdict | None = None
    """The failure of the gang's teardown, after a test that passed."""
    retries: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    reported_under: str | None = None
    """The earlier test that shows the same obstacle in full."""


class Attempts:
    def __init__(
        self,
        pool: Pool,
        options: Options,
        children: Mapping[str, frozenset[str]],
        collection_variables: Mapping[str, str],
    ) -> None:
        self._pool = pool
        self._options = options
        self._children = children
        self._collection_variables = collection_variables
        self._collected: set[Path] = set()
        self._tests_on_gang = 0
        self._failed_starts: collections.Counter[Shape] = collections.Counter()
        self._obstacles: dict[tuple[Shape, Path | None], Result] = {}

    def run(self, item: pytest.Item, successor: pytest.Item | None) -> Result:
        policies = _context.retry_policies(item)
        tries = [1] * len(policies)
        retries: list[str] = []
        while True:
            result = self._run_phases(item, successor)
            index = _policy_to_apply(result, policies, tries)
            if index is None:
                result.retries[:0] = retries
                return result
            # As with nested calls, the inner decorators count afresh.
            tries[: index + 1] = [*[1] * index, tries[index] + 1]
            retries.append(result.verdict.causes[0].headline())
            self._pool.tidy()

    def _run_phases(self, item: pytest.Item, successor: pytest.Item | None) -> Result:
        plan = item.stash[PLAN]
        shared_folder = self._pool.new_folder("test")
        shapes = [plan.shape._replace(size=size) for size in plan.phases] or [plan.shape]
        for phase, shape in enumerate(shapes):
            result = self._run_phase(item, successor, shape, phase, shared_folder)
            if result.verdict.outcome != "passed" or result.closing:
                if plan.phases:
                    result.notes.append(f"this was phase {phase}, on {shape.size} ranks")
                break
        if shared_folder.exists():
            remove_tree(shared_folder)
        return result

    def _run_phase(
        self,
        item: pytest.Item,
        successor: pytest.Item | None,
        shape: Shape,
        phase: int,
        shared_folder: Path,
    ) -> Result:
        pool, plan = self._pool, item.stash[PLAN]
        if obstacle := self._make_ready(shape, item.path):
            result = dataclasses.replace(obstacle, retries=[], notes=[])
            obstacle.reported_under = obstacle.reported_under or item.nodeid
            return result
        if successor and not self._can_share(plan, successor.stash[PLAN]):
            successor = None
        if successor and (obstacle := self._make_ready(shape, successor.path)):
            if obstacle.verdict.stops_run:
                return obstacle
            return self._run_phase(item, None, shape, phase, shared_folder)
        command = commands.RunTest(
            plan.nodeid,
            successor.stash[PLAN].nodeid if successor else None,
            shared_folder,
            phase,
            plan.check_collectives,
        )
        rules = Rules(timeout=plan.timeout, check_collectives=plan.check_collectives)
        verdict = pool.step(lambda _: command, rules)
        pool.forget_output(verdict)
        self._tests_on_gang += 1
        result = Result(verdict)
        in_place = (
            text for record in verdict.records if record.result for text in record.result.retries
        )
        result.retries.extend(dict.fromkeys(in_place))
        if not (successor and verdict.gang_is_sound):
            result.closing = pool.close(verdict.gang_is_sound, has_fixtures=successor is not None)
        return result

    def _can_share(self, plan: Plan, following: Plan) -> bool:
        is_due = self._tests_on_gang + 1 == self._options.recycle_after
        is_private = plan.has_gang_to_itself or following.has_gang_to_itself
        return plan.shape == following.shape and not is_private and not is_due

    def _make_ready(self, shape: Shape, path: Path) -> Result | None:
        """Returns what keeps the tests in that file from running, if anything does."""
        pool = self._pool
        if known := self._obstacles.get((shape, None)) or self._obstacles.get((shape, path)):
            return known
        if pool.identity != shape:
            self._collected, self._tests_on_gang = set(), 0
            verdict = pool.start(shape)
            if verdict.outcome == "failed":
                self._failed_starts[shape] += 1
                result = Result(verdict, reached_test=False)
                if self._failed_starts[shape] >= _START_ATTEMPTS:
                    self._obstacles[shape, None] = result
                return result
            pool.identity = shape
            del self._failed_starts[shape]
        if path not in self._collected:
            verdict = self._collect(shape, path)
            if verdict.outcome != "passed":
                pool.close(is_sound=False, has_fixtures=verdict.outcome == "skipped")
                self._obstacles[shape, path] = Result(verdict, reached_test=False)
                return self._obstacles[shape, path]
            self._collected.add(path)
        return None

    def _collect(self, shape: Shape, path: Path) -> Verdict:
        command = commands.Collect(path, self._collection_variables if shape.single_process else {})
        timeout = max(self._options.case_timeout, LEAST_START_TIMEOUT)
        verdict = self._pool.step(lambda _: command, Rules(f"the import of {path.name}", timeout))
        if verdict.outcome != "passed":
            return verdict
        difference = causes.collection_difference(verdict.records, self._children, path)
        return verdict if difference is None else failure(difference, verdict)


def _policy_to_apply(
    result: Result, policies: tuple[_context.RetryPolicy, ...], tries: list[int]
) -> int | None:
    verdict = result.verdict
    is_final = verdict.stops_run or verdict.xfail_reason is not None or not result.reached_test
    if verdict.outcome != "failed" or is_final or verdict.rules.single_process:
        return None
    cause = verdict.causes[0]
    for index, policy in enumerate(policies):
        if cause.raised is not None:
            accepts = index in cause.raised.retry_policies
        else:
            error = cause.error or RuntimeError(cause.headline())
            accepts = cause.kind != "PartialSkip" and policy.accepts(error)
        if accepts and (policy.max_try is None or tries[index] < policy.max_try):
            return index
    return None
