"""Runs a test under `same_as_one_rank`, and makes its verdict from the comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from disttest._controller.attempts import Result
from disttest._controller.plans import Plan
from disttest._controller.preparation import Preparation
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.finding import NOT_CHECKED
from disttest._gang.pool import Pool
from disttest._one_rank import check
from disttest._protocol.commands import TestContext
from disttest._record.runs import Run, Runs, Stopped, Unjudged
from disttest._report.summary import NOT_COMPARED_PROPERTY, SAME_AS_ONE_RANK_PROPERTY

_ORDINARY = {
    check.NO_TRAINING: "they neither train nor track",
    check.NO_STEP: "they track nothing, and step no optimizer outside torch.compile",
}


def run(
    plan: Plan,
    run_as_usual: Callable[[Sequence[TestContext]], Result],
    run_again: Callable[[int, Path, Sequence[TestContext]], Verdict],
    pool: Pool,
    preparation: Preparation,
) -> Result:
    """All ranks come first, so that a test which does not train costs no further run."""
    if reason := plan.why_not_compared:
        return _not_compared(run_as_usual(()), reason)
    size, may_stop = plan.spec.size, NOT_CHECKED not in plan.options.allow
    runs = Runs(pool, run_again)
    request = runs.placed(dataclasses.replace(check.REQUEST, may_stop=may_stop))
    result = run_as_usual((request,))
    first = Run(result.verdict, runs.take(request, size))
    if first.record.refusal and first.was_too_large:
        return _unjudged(result, plan, Unjudged(first.record.refusal))
    if not first.has_passed or result.closing:
        return result
    record = first.record
    if record.is_empty and not record.has_backward and not record.refusal:
        problem = (plan.must_compare and record.problem) or check.NO_TRAINING
        return _unjudged(result, plan, Unjudged(problem))
    if closing := pool.end():
        return dataclasses.replace(result, closing=closing)
    try:
        if preparation.tests_on_gang != 1:  # Earlier tests may have trained the model of a fixture.
            verdict, record = first = runs.run(size, request)
            if not first.has_passed:
                notes = ["it passed after other tests, and failed when it ran alone"]
                return dataclasses.replace(result, verdict=verdict, notes=notes)
        finding = check.compare(record, runs)
    except Stopped as stopped:
        return dataclasses.replace(result, verdict=stopped.verdict)
    except Unjudged as unjudged:
        return _unjudged(result, plan, unjudged)
    if finding is not None:
        return result.with_findings(finding)
    result.properties.append((SAME_AS_ONE_RANK_PROPERTY, f"steps compared: {record.steps}"))
    return result


def _unjudged(result: Result, plan: Plan, unjudged: Unjudged) -> Result:
    if unjudged.problem in _ORDINARY and not plan.must_compare:
        return _not_compared(result, _ORDINARY[unjudged.problem])
    return result.with_findings(unjudged.finding(check.SUBJECT, plan.spec.size))


def _not_compared(result: Result, reason: str) -> Result:
    if not result.verdict.failed:
        result.properties.append((NOT_COMPARED_PROPERTY, reason))
    return result
