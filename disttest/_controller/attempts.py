"""Runs one test on gangs: through its phases and retries, and to the end of each gang."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from disttest import _backends
from disttest._config import process_context
from disttest._config.options import Options
from disttest._controller import expansion, torch_classes, warning_filters
from disttest._controller.lookahead import Lookahead, can_share_gang
from disttest._controller.other_plugins import PLUGIN_TIMEOUT
from disttest._controller.plans import PLAN, Plan
from disttest._controller.preparation import Preparation, SetupFailure
from disttest._controller.retries import Tries
from disttest._diagnosis import failures, xfail
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence.finding import Finding
from disttest._evidence.records import Rules
from disttest._frozen import frozen
from disttest._gang.gang import Gang
from disttest._gang.pool import Pool
from disttest._gang.spec import GangSpec
from disttest._platform.gpu import placement
from disttest._protocol import commands
from disttest._protocol.events import Health
from disttest._report.summary import NOT_COMPARED_PROPERTY, NOT_RESUMED_PROPERTY


@dataclasses.dataclass
class Result:
    """All that there is to report of one test."""

    verdict: Verdict
    reached_test: bool = True
    closing: Verdict | None = None
    """The failure of the gang's end, after a test that had not failed."""
    retries: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    properties: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    shared_gpu_note: str | None = None
    reported_under: str | None = None
    """The earlier test that shows the same obstacle in full."""

    @property
    def last_verdict(self) -> Verdict:
        return self.closing or self.verdict

    def with_findings(self, *findings: Finding) -> Result:
        """With what further runs have shown. `allow` and an xfail apply to that."""
        verdict = self.verdict
        allowed = [each for each in findings if each.kind in verdict.rules.allowed]
        if causes := [each for each in findings if each.kind not in verdict.rules.allowed]:
            failed = dataclasses.replace(verdict.with_cause(causes[0]), causes=causes)
            verdict = xfail.apply(failed, causes)
        verdict = dataclasses.replace(verdict, allowed=[*self.verdict.allowed, *allowed])
        return dataclasses.replace(self, verdict=verdict)


@frozen
class TorchCase:
    """A test of one of torch's classes, at the moment when its harness would wait for the ranks."""

    spec: GangSpec
    command: Callable[[Path], commands.RunTorchCase]
    """Takes the gang's folder."""
    rules: Rules
    has_successor: bool


class Attempts:
    """The one way by which a test, of whatever kind, gets to run on ranks."""

    def __init__(self, pool: Pool, preparation: Preparation, options: Options) -> None:
        self.lookahead = Lookahead((), is_certain=False)
        self._pool = pool
        self._preparation = preparation
        self._options = options
        self._starts_over = preparation.starts_over

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> Result:
        successor = self.lookahead.next_on_ranks(nextitem)
        is_on_ranks = not item.stash[PLAN].spec.single_process
        tries = Tries(process_context.retry_policies(item) if is_on_ranks else ())
        retries: list[str] = []
        while True:
            result = self._run_once(item, successor, tries)
            verdict = result.verdict
            if not (result.reached_test and tries.might_retry(verdict)):
                break
            if obstacles := tries.obstacles(verdict):
                result.verdict = verdict.led_by(obstacles)
                result.notes.append("not retried, since the rerun decorator does not accept this")
                break
            tries.use_one(verdict)
            retries.append(verdict.headline)
        if _was_hindered_by_ranks(item, result.verdict):
            expansion.amend(item, spec=item.stash[PLAN].spec._replace(single_process=True))
            result = self._run_phases(item, None, Tries(()))
            result.notes.append("it failed on ranks, and so ran once with no group, as torch would")
        result.retries[:0] = retries
        return result

    def run_torch_case(self, item: pytest.Item, case: TorchCase) -> Result:
        live = self._pool.gang
        gang = live if live and live.spec == case.spec else self._preparation.start(case.spec)
        if isinstance(gang, SetupFailure):
            return Result(gang.verdict, reached_test=False)
        command = case.command(gang.folder)
        result = self._run_step(item, gang, command, case.rules, case.has_successor, Tries(()))
        if not self._starts_over(result.verdict):
            if self._options.same_as_one_rank and not result.verdict.failed:
                result.properties.append((NOT_COMPARED_PROPERTY, "they are torch's own test cases"))
            if self._options.asks_to_resume and not result.verdict.failed:
                result.properties.append((NOT_RESUMED_PROPERTY, "they are torch's own test cases"))
            return result
        Path(command.store_file).unlink(missing_ok=True)
        return self.run_torch_case(item, case)

    def _run_once(self, item: pytest.Item, successor: pytest.Item | None, tries: Tries) -> Result:
        """One try of the test, with the further runs that its options ask for."""
        plan = item.stash[PLAN]
        run = functools.partial(self._run_phases, item, successor, tries)
        run_again = functools.partial(self._run_again, item)
        if plan.options.same_as_one_rank:
            from disttest._controller import one_rank

            run = functools.partial(
                one_rank.run, plan, run, run_again, self._pool, self._preparation
            )
        if plan.resume:
            from disttest._controller import resume

            return resume.run(item, run, run_again, self._pool)
        return run()

    def _run_again(
        self,
        item: pytest.Item,
        size: int,
        folder: Path,
        contexts: Sequence[commands.TestContext],
        prepare: Callable[[], None] = lambda: None,
        timeout: float = math.inf,
    ) -> Verdict:
        """On new ranks, which have ended when it returns. No xfail of a conftest applies."""
        plan = item.stash[PLAN]
        spec = plan.spec._replace(size=size, nodes=1 if size % plan.spec.nodes else plan.spec.nodes)
        command = dataclasses.replace(_run_command(item, 0, folder, None, contexts), xfail=None)
        rules = _rules(plan)
        rules = dataclasses.replace(rules, timeout=min(timeout, rules.timeout))
        while True:
            self._pool.retire()
            self._pool.remove_test_folder(folder)  # A run that did not count may have saved there.
            prepare()
            gang = self._preparation.gang_for(spec, item, Lookahead((), is_certain=False))
            if isinstance(gang, SetupFailure):
                return gang.verdict
            result = self._run_step(item, gang, command, rules, False, Tries(()))
            if not self._starts_over(result.verdict):
                return result.last_verdict

    def _run_phases(
        self,
        item: pytest.Item,
        successor: pytest.Item | None,
        tries: Tries,
        contexts: Sequence[commands.TestContext] = (),
    ) -> Result:
        """Again from the first, if a rank turns out to have inherited an unsuitable library."""
        while True:
            result = self._try_phases(item, successor, tries, contexts)
            if not self._starts_over(result.verdict):
                return result

    def _try_phases(
        self,
        item: pytest.Item,
        successor: pytest.Item | None,
        tries: Tries,
        contexts: Sequence[commands.TestContext],
    ) -> Result:
        plan = item.stash[PLAN]
        if plan.spec.backend == _backends.DRY_RUN.name and plan.spec.has_rank_variables:
            return self._run_dry(item, tries)
        shared_folder = self._pool.new_test_folder()
        for phase, spec in enumerate(plan.specs):
            gang = self._preparation.gang_for(spec, item, self.lookahead)
            if isinstance(gang, SetupFailure):
                result = Result(gang.verdict, False, reported_under=gang.reported_under)
                gang.reported_under = gang.reported_under or item.nodeid
                break
            self._preparation.tests_on_gang += 1
            following = (
                _key(successor) if successor and self._can_go_on_to(plan, successor) else None
            )
            command = _run_command(item, phase, shared_folder, following, contexts)
            rules = dataclasses.replace(_rules(plan), has_next_phase=phase + 1 < len(plan.specs))
            result = self._run_step(item, gang, command, rules, following is not None, tries)
            if self._pool.zygotes.is_void or not _may_go_to_next_phase(result):
                result.notes += _phase_notes(plan, phase)
                break
        self._pool.remove_test_folder(shared_folder)
        return result

    def _run_dry(self, item: pytest.Item, tries: Tries) -> Result:
        from disttest._dry_run.run import DryRun

        plan = item.stash[PLAN]
        rules = _completed(_rules(plan), item, plan.spec, tries)
        for phase, spec in enumerate(plan.specs):
            command = _run_command(item, phase, Path())  # Each rank is given a folder of its own.
            dry = DryRun(self._pool, item, spec, command, rules, self._options.case_timeout).run()
            retries = _retries_in_ranks(dry.verdict)
            result = Result(dry.verdict, dry.reached_test, retries=retries, notes=dry.notes)
            if not _may_go_to_next_phase(result):
                result.notes += _phase_notes(plan, phase)
                break
        return result

    def _run_step(
        self,
        item: pytest.Item,
        gang: Gang,
        command: object,
        rules: Rules,
        goes_on: bool,
        tries: Tries,
    ) -> Result:
        verdict = gang.step(command, _completed(rules, item, gang.spec, tries))
        self._pool.zygotes.note_imports(verdict)
        result = Result(verdict, retries=_retries_in_ranks(verdict))
        if not gang.spec.single_process:
            result.shared_gpu_note = gang.shared_gpu_note
        if gang.shared_gpu_note and not gang.spec.has_rank_variables:
            result.notes.append(placement.OWN_CHOICE_NOTE)
        self._preparation.last_gang_broke = gang.health is not Health.CLEAN
        if goes_on and gang.health is Health.CLEAN:
            return result
        is_final = (
            verdict.failed and verdict.xfail_reason is None and not tries.might_retry(verdict)
        )
        ending = self._pool.end(is_hurried=is_final and not _passed_too_early(verdict))
        if ending and verdict.failed and not _passed_too_early(verdict):
            result.verdict = verdict.followed_by(ending)
        else:
            result.closing = ending
        return result

    def _can_go_on_to(self, plan: Plan, successor: pytest.Item) -> bool:
        return (
            can_share_gang(plan, successor.stash[PLAN])
            and self._preparation.has_collected(successor)
            and self._preparation.tests_on_gang != self._options.recycle_after
        )


def _rules(plan: Plan) -> Rules:
    return Rules(
        timeout=plan.options.case_timeout,
        check_collectives=plan.check_collectives,
        allowed=frozenset(plan.options.allow),
    )


def _completed(rules: Rules, item: pytest.Item, spec: GangSpec, tries: Tries) -> Rules:
    rules = dataclasses.replace(rules, may_retry=tries.any_left, is_error=warning_filters.is_error)
    if (limit := item.stash.get(PLUGIN_TIMEOUT, rules.timeout)) < rules.timeout:
        rules = dataclasses.replace(rules, timeout=limit, timeout_source="pytest-timeout's limit")
    return dataclasses.replace(rules, sanitize=True) if spec.sanitize else rules


def _key(item: pytest.Item) -> commands.NodeKey:
    return commands.NodeKey(item.path, item.stash[PLAN].nodeid)


def _run_command(
    item: pytest.Item,
    phase: int,
    folder: Path,
    following: commands.NodeKey | None = None,
    contexts: Sequence[commands.TestContext] = (),
) -> commands.RunTest:
    plan = item.stash[PLAN]
    return commands.RunTest(
        _key(item),
        item.stash.get(expansion.ORIGINAL, item).location,
        following,
        folder,
        phase,
        plan.check_collectives,
        plan.xfail,
        plan.options.seed_per_rank,
        tuple(contexts),
    )


def _retries_in_ranks(verdict: Verdict) -> list[str]:
    finished = filter(None, (record.result for record in verdict.records))
    return list({text: None for each in finished for text in each.retries})


def _phase_notes(plan: Plan, phase: int) -> list[str]:
    return [f"this was phase {phase}, on {plan.specs[phase].size} ranks"] if plan.phases else []


def _may_go_to_next_phase(result: Result) -> bool:
    has_passed = result.verdict.outcome is Outcome.PASSED or _passed_too_early(result.verdict)
    return has_passed and result.closing is None


def _passed_too_early(verdict: Verdict) -> bool:
    """A strict xfail that has passed may yet fail in a later phase."""
    return verdict.failed and all(
        isinstance(cause, failures.UnexpectedPass) for cause in verdict.causes
    )


def _was_hindered_by_ranks(item: pytest.Item, verdict: Verdict) -> bool:
    """Whether a plain test beside torch's classes failed for a group that it never asked for."""
    if not verdict.failed or verdict.stopper or item.stash[PLAN].spec.single_process:
        return False
    first = verdict.causes[0]
    if not isinstance(first, failures.Exceptions) or not torch_classes.is_plain_neighbour(item):
        return False
    if "default process group twice" in first.first.message:
        return True
    # A test that one rank passed, or that issued a call, has something to say on ranks.
    is_alike = len(first.ranks) == len(verdict.records) and not any(verdict.matching.calls)
    return is_alike and torch_classes.is_torchs_test_case(item)
