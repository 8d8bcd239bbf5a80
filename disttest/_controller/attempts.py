"""Gets one test run on the right gang: through start-up, collection, phases and retries."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path

import pytest

from disttest._config import process_context
from disttest._config.options import Options
from disttest._controller.lookahead import Lookahead, can_share_gang
from disttest._controller.plans import PLAN, GangSpec, Plan
from disttest._controller.pool import LEAST_START_TIMEOUT, Pool
from disttest._diagnosis import causes
from disttest._diagnosis.records import Rules
from disttest._diagnosis.verdict import Verdict, failure
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands

# A gang that cannot start is given one more chance, with the next test.
_START_ATTEMPTS = 2
# Failures come in runs, and importing a whole large suite after each would be slow.
_FILES_AFTER_A_FAILURE = 8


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
        children: Mapping[commands.NodeKey, frozenset[str]],
        collection_variables: Mapping[str, str],
    ) -> None:
        self._pool = pool
        self._options = options
        self._children = children
        self._collection_variables = collection_variables
        self._collected: set[Path] = set()
        self._tests_on_gang = 0
        self._last_gang_broke = False
        self._failed_starts: collections.Counter[GangSpec] = collections.Counter()
        self._obstacles: dict[tuple[GangSpec, Path | None], Result] = {}

    def run(self, item: pytest.Item, successor: pytest.Item | None, lookahead: Lookahead) -> Result:
        policies = process_context.retry_policies(item)
        tries = [1] * len(policies)
        retries: list[str] = []
        while True:
            result = self._run_phases(item, successor, lookahead)
            index = _policy_to_apply(result, policies, tries)
            if index is None:
                result.retries[:0] = retries
                return result
            # As with nested calls, the inner decorators count afresh.
            tries[: index + 1] = [*[1] * index, tries[index] + 1]
            retries.append(result.verdict.causes[0].headline())
            self._pool.tidy()

    def _run_phases(
        self, item: pytest.Item, successor: pytest.Item | None, lookahead: Lookahead
    ) -> Result:
        plan = item.stash[PLAN]
        shared_folder = self._pool.new_folder("test")
        specs = [plan.spec._replace(size=size) for size in plan.phases] or [plan.spec]
        for phase, spec in enumerate(specs):
            if obstacle := self._make_ready(spec, item, lookahead):
                result = dataclasses.replace(obstacle, retries=[], notes=[])
                obstacle.reported_under = obstacle.reported_under or item.nodeid
                break
            result = self._run_phase(item, successor, phase, shared_folder)
            verdict = result.verdict
            # A strict xfail may yet fail in a later phase.
            is_early = verdict.causes and all(cause.is_unexpected_pass for cause in verdict.causes)
            if (verdict.outcome != "passed" and not is_early) or result.closing:
                if plan.phases:
                    result.notes.append(f"this was phase {phase}, on {spec.size} ranks")
                break
        if shared_folder.exists():
            remove_tree(shared_folder)
        return result

    def _run_phase(
        self, item: pytest.Item, successor: pytest.Item | None, phase: int, shared_folder: Path
    ) -> Result:
        pool, plan = self._pool, item.stash[PLAN]
        self._tests_on_gang += 1
        if successor and not self._can_go_on_to(plan, successor):
            successor = None
        command = commands.RunTest(
            _key(item),
            _key(successor) if successor else None,
            shared_folder,
            phase,
            plan.check_collectives,
            plan.xfail,
        )
        rules = Rules(timeout=plan.timeout, check_collectives=plan.check_collectives)
        verdict = pool.step(lambda _: command, rules)
        pool.forget_output(verdict)
        result = Result(verdict)
        finished = filter(None, (record.result for record in verdict.records))
        result.retries.extend({text: None for each in finished for text in each.retries})
        self._last_gang_broke = not verdict.gang_is_sound
        if not (successor and verdict.gang_is_sound):
            result.closing = pool.close(verdict.gang_is_sound, has_fixtures=successor is not None)
        return result

    def _can_go_on_to(self, plan: Plan, successor: pytest.Item) -> bool:
        return (
            can_share_gang(plan, successor.stash[PLAN])
            and successor.path in self._collected
            and self._tests_on_gang != self._options.recycle_after
        )

    def _make_ready(self, spec: GangSpec, item: pytest.Item, lookahead: Lookahead) -> Result | None:
        """Returns what keeps the test from running, if anything does."""
        pool, obstacles = self._pool, self._obstacles
        while not (known := obstacles.get((spec, None)) or obstacles.get((spec, item.path))):
            if pool.identity == spec and item.path in self._collected:
                return None
            if failed := self._start(spec):
                return failed
            # As in pytest, all files are imported before any fixture can affect an import.
            most = _FILES_AFTER_A_FAILURE if self._last_gang_broke else None
            for path in lookahead.files_for_gang(item, most):
                if (spec, path) in obstacles:
                    continue
                verdict = self._collect(spec, path)
                if verdict.stops_run:
                    return Result(verdict, reached_test=False)
                if verdict.outcome == "passed":
                    self._collected.add(path)
                    continue
                obstacles[spec, path] = Result(verdict, reached_test=False)
                if verdict.outcome == "failed":
                    pool.discard()
                    break
        if not self._tests_on_gang:
            pool.discard()
        return known

    def _start(self, spec: GangSpec) -> Result | None:
        self._collected, self._tests_on_gang = set(), 0
        verdict = self._pool.start(spec)
        if verdict.outcome == "passed":
            self._pool.identity = spec
            del self._failed_starts[spec]
            return None
        self._failed_starts[spec] += 1
        result = Result(verdict, reached_test=False)
        if self._failed_starts[spec] >= _START_ATTEMPTS:
            self._obstacles[spec, None] = result
        return result

    def _collect(self, spec: GangSpec, path: Path) -> Verdict:
        command = commands.Collect(path, self._collection_variables if spec.single_process else {})
        timeout = max(self._options.case_timeout, LEAST_START_TIMEOUT)
        verdict = self._pool.step(lambda _: command, Rules(f"the import of {path.name}", timeout))
        self._pool.forget_output(verdict)
        if verdict.outcome != "passed":
            return verdict
        difference = causes.collection_difference(verdict.records, self._children, path)
        return verdict if difference is None else failure(difference, verdict)


def _key(item: pytest.Item) -> commands.NodeKey:
    return commands.NodeKey(item.path, item.stash[PLAN].nodeid)


def _policy_to_apply(
    result: Result, policies: tuple[process_context.RetryPolicy, ...], tries: list[int]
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
