"""The whole run, as the standard by which each resumed run is judged."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from disttest._diagnosis import failures, hangs
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._record import round_off
from disttest._record.entries import Problem
from disttest._record.perturbation import Perturbation
from disttest._record.runs import Run, Unjudged
from disttest._record.training import Kind
from disttest._resume.causes import Cause, Mismatch
from disttest._resume.comparison import Comparison
from disttest._resume.recorded import Recorded, Tensors
from disttest._resume.renaming import named_like
from disttest._resume.trials import Trials
from disttest._resume.untrained import Untrained
from disttest._trace.calls import Family

_SEED_IT = (
    "Seed every generator that the weights and the data come from, and keep all files in "
    "world.tmp_path. Have all ranks look for a checkpoint before any saves one, as by a barrier"
)
# A gradient that is half or twice what it should be must show.
_LARGEST_LIMIT = 0.5


class Outcome(NamedTuple):
    """What came of one resumed run."""

    verdict: Verdict | None = None
    """Kept only if something is wrong."""
    start: int | None = None
    """The number of steps that it left out, if it loaded what the whole run had by then."""
    mismatch: Mismatch | None = None
    problem: Problem | None = None


class Reference:
    """The judge of resumed runs. It measures the round-off only once that is needed."""

    def __init__(self, trials: Trials, whole: Recorded, verdict: Verdict) -> None:
        """Runs the test once more, to see whether it repeats. Raises Unjudged if it does not."""
        self._trials, self._whole = trials, whole
        self._has_looked_further = False
        self._fresh: dict[int, Tensors] = {}
        self._perturbed: list[Sequence[Untrained]] = []
        # DDP regroups its buckets after a process's first step, and so adds in another order.
        self._regroups = whole.size > 2 and any(
            each.call.in_backward and each.call.family == Family.ALL_REDUCE and not each.call.module
            for each in verdict.matching.matches
        )
        run, again = trials.resumed(whole.size)
        comparison = Comparison(whole, again, 0)
        mismatch = _failure(run) or (_RESUMES if comparison.start else comparison.at_start())
        self.is_exact = not (mismatch or comparison.bit_for_bit())
        if self.is_exact:
            mismatch = comparison.of_last_weights()
        elif not (mismatch := mismatch or self._beyond_round_off(comparison)):
            self._round_off.add(again.training)
        if mismatch:
            reason = f"the test does not repeat: a second run in an empty folder {mismatch.text}"
            raise Unjudged(Problem(reason, _SEED_IT))

    def judge(self, run: Run, resumed: Recorded, steps_done: int) -> Outcome:
        if run.record.refusal:
            return Outcome(problem=run.record.refusal)
        if failure := _failure(run):
            return Outcome(run.verdict, mismatch=failure)
        if run.record.problem:
            return Outcome(problem=run.record.problem)
        record = named_like(self._whole.record, resumed.record)
        comparison = Comparison(self._whole, replace(resumed, record=record), steps_done)
        is_same_size = resumed.size == self._whole.size
        if not is_same_size and (self._whole.has_plain_shards or resumed.has_plain_shards):
            return Outcome(problem=_PLAIN_SHARDS)
        if mismatch := comparison.at_start():
            if not (is_same_size or comparison.start) and self._starts_afresh(resumed):
                return Outcome(start=0)
            return Outcome(run.verdict, mismatch=mismatch)
        try:
            mismatch = self._in_steps(comparison, is_same_size)
        except Unjudged as unjudged:
            return Outcome(start=comparison.start, problem=unjudged.problem)
        return Outcome(mismatch and run.verdict, comparison.start, mismatch)

    def _starts_afresh(self, resumed: Recorded) -> bool:
        """A model that is sharded before it is initialized has other first weights at each size."""
        if resumed.size not in self._fresh:
            self._fresh[resumed.size] = self._trials.resumed(resumed.size)[1].bits("weights", 0)
        return resumed.bits("weights", 0) == self._fresh[resumed.size]

    def _in_steps(self, comparison: Comparison, is_same_size: bool) -> Mismatch | None:
        if self.is_exact and is_same_size:
            if not (mismatch := comparison.bit_for_bit()):
                return comparison.of_untrained() or comparison.of_last_weights()
            if not (self._regroups and mismatch.cause is Cause.OTHER_STATE):
                return mismatch
        if not is_same_size and (draw := self._whole.record.draw):
            if mismatch := comparison.of_learning_rates():
                return mismatch
            reason = f"the module {draw.module} draws other random numbers at another world size"
            remedy = "Set its dropout or noise to 0 in this test, or resume at the same size only"
            raise Unjudged(Problem(reason, remedy, draw.site))
        return (
            self._beyond_round_off(comparison)
            or comparison.of_untrained(self._perturbed)
            or comparison.of_last_weights(self._round_off)
        )

    def _beyond_round_off(self, comparison: Comparison) -> Mismatch | None:
        if self._whole.has_plain_shards:
            raise Unjudged(_PLAIN_SHARDS)
        mismatch = comparison.within(self._round_off)
        if mismatch and not self._has_looked_further:
            self._has_looked_further = True
            further = round_off.further_perturbations(self._whole.record.epsilon)
            self._measure(self._round_off, further)
            mismatch = comparison.within(self._round_off)
        first = comparison.differences(self._round_off, 0)
        limits = [each.limit for kind, _, each in first if kind is Kind.GRADIENT]
        if not mismatch and statistics.median(limits or [0]) >= _LARGEST_LIMIT:
            reason = (
                f"in step {comparison.start + 1} the round-off is so large that no bug could show"
            )
            raise Unjudged(Problem(reason, "Take fewer steps, or lower the learning rate"))
        return mismatch

    @functools.cached_property
    def _round_off(self) -> round_off.RoundOff:
        measured = round_off.RoundOff(self._whole.training)
        self._measure(measured, round_off.perturbations(self._whole.record.epsilon))
        return measured

    def _measure(self, off: round_off.RoundOff, perturbations: Iterable[Perturbation]) -> None:
        """Such a run may fail the test's own assertions, once it has trained."""
        for each in perturbations:
            _, moved = self._trials.resumed(self._whole.size, perturbation=each)
            if moved.record.steps != self._whole.record.steps:
                reason = "it takes another number of steps once its weights move by their round-off"
                remedy = "Train for a fixed number of steps, and assert on exact values only then"
                raise Unjudged(Problem(reason, remedy))
            off.add(moved.training)
            self._perturbed.append(moved.untrained)


_RESUMES = Mismatch(Cause.STEP_COUNT, "took another number of steps")
_PLAIN_SHARDS = Problem(
    "ranks hold different plain tensors under one name, which can only be compared bit for bit",
    "Resume at the same world size with deterministic algorithms, or make the shards DTensors",
)


def _failure(run: Run) -> Mismatch | None:
    if run.has_passed:
        return None
    if not run.verdict.causes:
        return Mismatch(Cause.FAILED, "was skipped")
    cause = run.verdict.causes[0]
    is_hang = isinstance(cause, hangs.Hang) or cause.kind == "Deadlock"
    place = wording.at(cause.site and cause.site._replace(via=""))
    who, summary = wording.ranks(cause.ranks) + place, cause.summary.strip().partition("\n")[0]
    if is_hang:
        text = f"hung: {who}"
    elif isinstance(cause, failures.Exceptions):
        text = f"raised {cause.first.class_name} on {who}"
    else:
        text = f"failed with {cause.kind} on {who}"
    return Mismatch(
        Cause.FAILED, f"{text}: {summary}".rstrip(": "), cause.details, (is_hang, place)
    )
