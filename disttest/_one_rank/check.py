"""Decides which runs a comparison needs, and whether it can be trusted."""

from __future__ import annotations

import dataclasses

import numpy

from disttest._diagnosis.verdict import Outcome
from disttest._evidence import wording
from disttest._evidence.finding import Finding
from disttest._one_rank import repetition, report, sensitivity
from disttest._one_rank.comparison import Comparison, Mismatch, Subject
from disttest._record import round_off
from disttest._record.entries import Problem
from disttest._record.perturbation import Perturbation
from disttest._record.record import Record
from disttest._record.recorder import REPORT_IT, Request
from disttest._record.round_off import RoundOff
from disttest._record.runs import Run, Runs, Unjudged
from disttest._record.training import Training

SUBJECT = "that the ranks train as one does"
REQUEST = Request(outputs=True, last_values=True)
NO_TRAINING = Problem(
    "the test neither trains nor tracks",
    "Step an optimizer of torch.optim, or give results to disttest.track",
)
NO_STEP = Problem(
    "the test has gradients, but no step of an optimizer was seen",
    "Step an optimizer of torch.optim outside torch.compile. Or update the weights by hand, and "
    "give them to disttest.track",
)
_SEED_IT = (
    "Seed every generator that the weights and the data come from, and keep files in world.tmp_path"
)


def compare(record: Record, runs: Runs) -> Finding | None:
    """Takes the record of the run on all ranks. Raises Unjudged or Stopped."""
    try:
        with numpy.errstate(all="ignore"):  # A training may well have NaN in it.
            return _compare(record, runs)
    except (ArithmeticError, LookupError, ValueError) as error:  # The other tests must still run.
        raise Unjudged(
            Problem(f"the records could not be compared ({error!r})", REPORT_IT)
        ) from None


def _compare(record: Record, runs: Runs) -> Finding | None:
    if record.problem:
        raise Unjudged(record.problem)
    reference = _reference(runs, is_needed=not record.is_empty)
    if reference.record.has_unseen_steps and not record.steps:
        # Its tracked values could agree, and the test pass with its training unseen.
        raise Unjudged(NO_STEP._replace(reason="the test has an optimizer, but no step was seen"))
    training = Training(record, like=reference)
    comparison = Comparison(training, measured := RoundOff(reference))
    if mismatch := comparison.at_the_start():
        _require_repeat(reference, runs)
        if mismatch.subject is Subject.STEPS:
            _require_no_overflow(record, reference.record)
        return report.finding(mismatch, comparison)
    _require_places(training)
    epsilon = reference.record.epsilon
    for each in round_off.perturbations(epsilon) if epsilon else ():
        measured.add(perturbed := _perturbed(reference, runs, each))
    if not epsilon or repetition.is_suspect(measured, perturbed):
        _require_repeat(reference, runs)
    mismatch = comparison.first_mismatch()
    if mismatch:
        _require_no_overflow(record, reference.record)
    if _may_come_of_draws(mismatch, comparison) if mismatch else sensitivity.problem(measured):
        _require_no_draws(record, reference.record)
    if mismatch and mismatch.may_be_round_off and epsilon:
        for each in round_off.further_perturbations(epsilon):
            measured.add(_perturbed(reference, runs, each))
        mismatch = comparison.first_mismatch()
    if mismatch:
        finding = report.finding(mismatch, comparison)
        if epsilon and record.epsilon > 2 * epsilon:
            _require_more_than_precision(training, reference, runs)
        return finding
    if problem := sensitivity.problem(measured):
        raise Unjudged(problem)
    return None


def _may_come_of_draws(mismatch: Mismatch, comparison: Comparison) -> bool:
    """A model may draw and use nothing, as a LayerDrop of 0 does. In float32 its outputs tell."""
    if mismatch.subject in (Subject.SETTING, Subject.TRAINED):
        return False
    is_fine = comparison.reference.record.epsilon <= round_off.FLOAT32
    is_in_step = mismatch.subject in (Subject.GRADIENT, Subject.CLIPPING, Subject.UPDATE)
    return not (is_fine and is_in_step and comparison.has_same_outputs(mismatch.step))


def _require_more_than_precision(training: Training, reference: Training, runs: Runs) -> None:
    """For ranks that compute or reduce in fewer bits than one rank does."""
    coarse = RoundOff(reference)
    for each in round_off.perturbations(training.record.epsilon):
        coarse.add(_perturbed(reference, runs, each))
    if Comparison(training, coarse).first_mismatch() is None:
        reason = (
            "the ranks compute or reduce their gradients in fewer bits than one rank does, and "
            "differ from it by no more than that explains"
        )
        remedy = "Use the same precision at every world size, and reduce gradients in that one"
        raise Unjudged(Problem(reason, remedy))


def _run(runs: Runs, perturbation: Perturbation | None = None) -> Run:
    return runs.run(1, dataclasses.replace(REQUEST, perturbation=perturbation))


def _reference(runs: Runs, is_needed: bool) -> Training:
    """It is not needed if the ranks took no step, unless one rank does."""
    verdict, record = run = _run(runs)
    if record.is_empty and not is_needed:
        raise Unjudged(NO_STEP if record.has_backward else NO_TRAINING)
    if record.refusal:
        raise Unjudged(record.refusal)
    remedy = "Let the test run at world size 1, where it gets the whole batch and the whole model"
    if verdict.outcome is Outcome.SKIPPED:
        raise Unjudged(Problem("on one rank the test is skipped", remedy))
    if not run.has_passed:
        cause = verdict.causes[0]
        reason = f"on one rank the test fails: {cause.kind}: {cause.summary}"
        raise Unjudged(Problem(reason, remedy, cause.site), cause)
    if record.problem:
        raise Unjudged(record.problem)
    if record.is_empty:
        raise Unjudged(Problem("on one rank the test neither trains nor tracks", remedy))
    return Training(record)


def _perturbed(reference: Training, runs: Runs, perturbation: Perturbation) -> Training:
    """It may fail the test's own assertions, which have no room for the perturbation."""
    verdict, record = _run(runs, perturbation)
    if repetition.outline(record) == repetition.outline(reference.record) and not record.problem:
        return Training(record)
    _require_repeat(reference, runs)
    reason = "when its first weights move by their round-off, the test on one rank "
    if not verdict.failed:
        remedy = "Train for a fixed number of steps"
        raise Unjudged(Problem(f"{reason}steps or tracks another number of times", remedy))
    cause = verdict.causes[0]
    remedy = "Move assertions on exact values after the training, or into a test of their own"
    raise Unjudged(Problem(f"{reason}fails: {cause.kind}", remedy, cause.site), cause)


def _require_repeat(reference: Training, runs: Runs) -> None:
    again = _run(runs).record
    if what := repetition.what_varies(reference, Training(again)):
        _require_no_draws(reference.record)
        reason = f"the test does not repeat on one rank: two runs differ in {what}"
        raise Unjudged(Problem(reason, _SEED_IT))


def _require_no_draws(*records: Record) -> None:
    if draw := next((each.draw for each in records if each.draw), None):
        reason = f"the module {draw.module} draws random numbers, and other ones on each rank"
        remedy = "Set its dropout or noise to 0 in this test, or call eval() on that module"
        raise Unjudged(Problem(reason, remedy, draw.site))


def _require_no_overflow(*records: Record) -> None:
    if any(each.has_skipped_overflow for each in records):
        reason = (
            "gradients overflowed and a step was skipped, which happens in other steps when the "
            "batch is split"
        )
        raise Unjudged(Problem(reason, "Give the GradScaler a lower init_scale, or use bfloat16"))


def _require_places(training: Training) -> None:
    for name, ranks in training.unplaced.items():
        step = next(each for each in training.record.ranks[ranks[0]].steps if name in each.weights)
        shape = list(step.weights[name].values.shape)
        reason = (
            f"{name} of {wording.ranks(ranks)}, with shape {shape}, cannot be placed: no parameter "
            "on one rank starts with those values"
        )
        remedy = (
            "Make the whole weight from one seed on every rank, and cut the shard from it along "
            "one dimension, with no padding. Or make it a DTensor, as fully_shard does"
        )
        raise Unjudged(Problem(reason, remedy, step.site))
