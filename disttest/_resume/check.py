"""Runs a test whole, then from each crash point, and gathers what went wrong."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from time import monotonic  # By name, or an ordinary test's mock would get the call.
from typing import NamedTuple

from disttest._diagnosis import hangs
from disttest._diagnosis.verdict import Verdict
from disttest._frozen import frozen
from disttest._record.entries import Problem
from disttest._record.runs import Run, Stopped, Unjudged
from disttest._resume import crash_points
from disttest._resume.causes import Cause, Mismatch
from disttest._resume.crash_points import CrashPoint
from disttest._resume.cuts import Cuts, with_events
from disttest._resume.folders import FolderState
from disttest._resume.recorded import Recorded
from disttest._resume.reference import Outcome, Reference
from disttest._resume.trials import Trials

_PROGRESS_INTERVAL = 10.0
SAVES_NOTHING = Problem(
    "the test saves nothing in world.tmp_path",
    "Save checkpoints there, and resume from there. Give a script {tmp_path} as its folder",
)
TAKES_NO_STEP = Problem(
    "the test takes no step of an optimizer",
    "Train with an optimizer of torch.optim, whose step is outside torch.compile",
)


class UnknownPoint(Exception):
    """An id of --crash-point that the run has not."""


class Trial(NamedTuple):
    """One crash point at one world size, with what came of it."""

    point: CrashPoint
    size: int
    outcome: Outcome


@frozen
class Exploration:
    """All that a check has tried."""

    trials: Sequence[Trial]
    summary: str
    problem: Problem | None
    stopped: Verdict | None
    """That of the resumed run in which the session ended, as by Ctrl-C."""


def explore(
    trials: Trials,
    run: Run,
    whole: Recorded,
    sizes: Sequence[int],
    *,
    seed: int,
    only: Sequence[str],
    title: str,
) -> Exploration:
    """Takes the whole run, which has passed. Raises Unjudged, UnknownPoint or Stopped."""
    cuts, total = _cuts(trials, run), whole.record.steps
    points, sampled_from = (_named(cuts, only), None) if only else crash_points.choose(cuts, seed)
    reference = Reference(trials, whole, run.verdict)
    known: dict[Hashable, Outcome] = {(FolderState(()).key, trials.size, False): Outcome(start=0)}
    done: list[Trial] = []
    next_report, cut_short, stopped = monotonic() + _PROGRESS_INTERVAL, "", None
    for number, point in enumerate(points):
        if monotonic() > next_report:
            next_report = monotonic() + _PROGRESS_INTERVAL
            _show_progress(f"{title} is at crash point {number + 1} of {len(points)}", done)
        state = point.state
        for size in sorted(sizes, key=lambda each: each != trials.size):
            if (key := (state.key, size, point.steps_done == total)) not in known:
                try:
                    known[key] = reference.judge(*trials.resumed(size, state), point.steps_done)
                except Stopped as error:
                    cut_short, stopped = f"the session ended at {point.id}", error.verdict
                    break
            done.append(Trial(point, size, outcome := known[key]))
            if outcome.mismatch and outcome.verdict:  # The other sizes would only repeat it.
                if any(isinstance(each, hangs.Timeout) for each in outcome.verdict.causes):
                    cut_short = "stopped at the first timeout"
                break
        if cut_short:
            break
    count = len({each.point for each in done})
    summary = f"resumed from {count} crash point{'s' * (count != 1)}"
    if cut_short:
        summary += f" of {len(points)}, and {cut_short}"
    elif sampled_from:
        summary += f", which seed {seed} chose from {sampled_from} or more, with one of each kind"
    done = [_with_loss(each, done, cuts) for each in done]
    return Exploration(done, summary, _problem(done, total, is_narrowed=bool(only)), stopped)


def _show_progress(text: str, done: Sequence[Trial]) -> None:
    if failed := len({each.point for each in done if each.outcome.mismatch}):
        text += f", and {failed} failed so far"
    print(f"\ndisttest: {text}", end="", file=sys.stderr, flush=True)


def _cuts(trials: Trials, run: Run) -> Cuts:
    changes = [trials.store.changes(rank) for rank in range(trials.size)]
    everything = [change for own in changes for change in own]
    unseen = FolderState(everything).first_difference(trials.store, trials.folder)
    if not (unseen or any(change.has_bytes for change in everything)):
        raise Unjudged(SAVES_NOTHING)
    if not (run.record.steps or run.record.refusal):
        raise Unjudged(TAKES_NO_STEP)
    if run.record.problem:
        raise Unjudged(run.record.problem)
    if unseen:
        reason = f"{unseen} was changed by a subprocess, or by native code that is not watched"
        remedy = "Write it in the rank's own process, through a file that Python has opened"
        raise Unjudged(Problem(reason, remedy))
    pairs = zip(changes, run.verdict.records, strict=True)
    return Cuts([with_events(own, record.marks, trials.size) for own, record in pairs])


def _named(cuts: Cuts, ids: Sequence[str]) -> list[CrashPoint]:
    found = {each: crash_points.find(cuts, each) for each in ids}
    if missing := [each for each, point in found.items() if point is None]:
        raise UnknownPoint(missing[0])
    return sorted(filter(None, found.values()), key=lambda point: sum(point.cut))


def _with_loss(trial: Trial, trials: Sequence[Trial], cuts: Cuts) -> Trial:
    """Adds what only the other trials can show."""
    point, size, outcome = trial
    if outcome.mismatch or outcome.start is None:
        return trial
    peers = [each for each in trials if each.size == size]
    is_last = point.id == CrashPoint(cuts, cuts.end).id
    if is_last and all(each.outcome.start == 0 for each in peers):
        mismatch = Mismatch(Cause.NEVER, "started again from the first step, as it always does")
        return trial._replace(outcome=outcome._replace(mismatch=mismatch))
    earlier = [each for each in peers if each.point.precedes(point)]
    best = max(reversed(earlier), key=lambda each: each.outcome.start or 0)
    if (best.outcome.start or 0) <= outcome.start:
        return trial
    now = f"went on after step {outcome.start}" if outcome.start else "started again"
    text = f"{now}: the checkpoint of step {best.outcome.start} was lost"
    detail = f"After an earlier kill, when {best.point}, it went on from that checkpoint."
    mismatch = Mismatch(Cause.LOST, text, [detail], earlier=best.point.id)
    return trial._replace(outcome=outcome._replace(mismatch=mismatch))


def _problem(trials: Sequence[Trial], total: int, is_narrowed: bool) -> Problem | None:
    if problem := next(filter(None, (each.outcome.problem for each in trials)), None):
        return problem
    if is_narrowed or any(each.outcome.start not in (0, total) for each in trials):
        return None
    reason = "no resumed run both loaded a checkpoint and took a step"
    return Problem(reason, "Save a checkpoint before the last step")
