"""Runs a test under `--check-resume`, and makes its verdict from what the crash points show."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import pytest

from disttest import _backends
from disttest._controller.attempts import Result
from disttest._controller.plans import PLAN, Plan, marker_arguments
from disttest._controller.rerun_line import NARROWED
from disttest._evidence.finding import NOT_CHECKED
from disttest._gang.pool import Pool
from disttest._record.entries import Problem
from disttest._record.runs import Stopped, Unjudged
from disttest._report.summary import NOT_RESUMED_PROPERTY, RESUMED_PROPERTY
from disttest._resume import check, report
from disttest._resume.trials import RunAgain, Trials

_ORDINARY = {
    check.SAVES_NOTHING: "they save nothing in world.tmp_path",
    check.TAKES_NO_STEP: "they do not train",
}


def run(
    item: pytest.Item, run_as_usual: Callable[[], Result], run_again: RunAgain, pool: Pool
) -> Result:
    plan = item.stash[PLAN]
    # A test that was singled out cannot pass unchecked, as one among many can.
    is_singled_out = "resume" in marker_arguments(item) or plan.options.program is not None
    if obstacle := _obstacle(plan, pool):
        result = run_as_usual()
        if result.verdict.failed or result.closing:
            return result
        return _unjudged(result, plan, obstacle, None if is_singled_out else obstacle.reason)
    earlier = run_as_usual() if plan.options.same_as_one_rank else None
    if earlier and (earlier.verdict.failed or earlier.closing):
        return earlier
    may_stop = NOT_CHECKED not in plan.options.allow
    with contextlib.closing(Trials(pool, run_again, plan.spec.size, may_stop)) as trials:
        whole, recorded = trials.whole()
        result = earlier if earlier and whole.has_passed else Result(whole.verdict)
        if whole.record.refusal and whole.was_too_large:
            return _unjudged(result, plan, whole.record.refusal)
        if not whole.has_passed:
            return result
        seed, only = plan.options.seed, plan.options.crash_points
        try:
            found = check.explore(
                trials, whole, recorded, plan.resume_sizes, seed=seed, only=only, title=item.nodeid
            )
        except Stopped as stopped:
            return Result(stopped.verdict)
        except check.UnknownPoint as error:
            return Result(whole.verdict.with_cause(report.unknown_point(str(error))))
        except Unjudged as error:
            excuse = None if is_singled_out else _ORDINARY.get(error.problem)
            return _unjudged(result, plan, error.problem, excuse)
        return _explored(item, result, found, trials)


def _obstacle(plan: Plan, pool: Pool) -> Problem | None:
    """Why the test cannot be resumed at all. The reason fits one test or many."""
    if plan.spec.single_process or plan.phases:
        reason = "phases and single_process rule that out"
        return Problem(reason, "Write one test on ranks, which resumes if it finds a checkpoint")
    if plan.spec.backend == _backends.DRY_RUN.name:
        return Problem("a dry run has no values", "Give the marker backend='gloo'")
    if plan.xfail is not None:
        return Problem("a conftest expects a failure", "Put the xfail mark on the test itself")
    if plan.options.no_diagnosis:
        return Problem("--no-diagnosis hides the order of the ranks", "Leave that option out")
    if pool.cluster is not None:
        return Problem("the hosts of --join-job have no common clock", "Use --simulate-nodes")
    return None


def _explored(
    item: pytest.Item, result: Result, found: check.Exploration, trials: Trials
) -> Result:
    result.properties.append((RESUMED_PROPERTY, found.summary))
    result.notes.append(f"the test was {found.summary}")
    groups = report.by_cause(found)
    findings = [report.finding(each, found, trials) for each in groups]
    if found.stopped:
        causes = [*found.stopped.causes, *findings]
        return dataclasses.replace(
            result, verdict=dataclasses.replace(found.stopped, causes=causes)
        )
    if not groups:
        problem = found.problem
        return _unjudged(result, item.stash[PLAN], problem) if problem else result
    point, size, outcome = groups[0][0]
    ids = filter(None, (outcome.mismatch and outcome.mismatch.earlier, point.id))
    item.stash[NARROWED] = {"resume-world-size": str(size), "crash-point": ",".join(ids)}
    if found.problem and (findings[0].kind in result.verdict.rules.allowed):
        findings.append(Unjudged(found.problem).finding(report.SUBJECT, trials.size))
    result = result.with_findings(*findings)
    if result.verdict.failed and outcome.verdict:  # Its logs are the ones to read.
        result.verdict = dataclasses.replace(result.verdict, records=outcome.verdict.records)
    return result


def _unjudged(result: Result, plan: Plan, problem: Problem, excuse: str | None = None) -> Result:
    if excuse is None:
        return result.with_findings(Unjudged(problem).finding(report.SUBJECT, plan.spec.size))
    result.properties.append((NOT_RESUMED_PROPERTY, excuse))
    return result
