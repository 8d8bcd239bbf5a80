"""Tells whether the test repeats on one rank. What does not would count as round-off."""

from __future__ import annotations

import statistics

from disttest._one_rank import report, sensitivity
from disttest._record import round_off
from disttest._record.record import Record
from disttest._record.round_off import RoundOff
from disttest._record.training import Kind, Training

# In units of epsilon: more round-off than this in the first step may be no round-off at all.
_SUSPECT_ROUND_OFF = 64
# What round-off may well have grown by in a later step, or in a tracked value.
_GROWTH = 1e-3


def outline(record: Record) -> object:
    return record.steps, [each.name for each in record.ranks[0].tracked]


def is_suspect(measured: RoundOff, perturbed: Training) -> bool:
    """Whether the runs on one rank differ by more than a perturbation is likely to explain."""
    own, other = (each.record.ranks[0].steps for each in (measured.reference, perturbed))
    if [each.batch for each in own] != [each.batch for each in other]:
        return True
    least = _SUSPECT_ROUND_OFF * perturbed.record.epsilon
    for step in own:
        sizes = [
            e.round_off
            for e in sensitivity.own_differences(measured, Kind.GRADIENT, step.number).values()
        ]
        if statistics.median(sizes or [0]) > least + _GROWTH * bool(step.number):
            return True
    tracked = (each for series in sensitivity.of_tracked(measured).values() for each in series)
    is_large = any(each.round_off > least + _GROWTH for each in tracked)
    return is_large or sensitivity.problem(measured) is not None


def what_varies(reference: Training, again: Training) -> str | None:
    """A GPU may add up in any order, so the last bits do not count."""
    if outline(again.record) != outline(reference.record):
        return "how often they step or track"
    first = _SUSPECT_ROUND_OFF * round_off.FLOAT32 + reference.record.epsilon
    later = _SUSPECT_ROUND_OFF * reference.record.epsilon + _GROWTH

    def varying(kind: Kind, position: int) -> list[str]:
        names = []
        for name in reference.values[kind]:
            own, other = (each.copies(kind, name, position) for each in (reference, again))
            if own and other:
                a, b = own[0].values, other[0].values
                if a.shape != b.shape or (a - b).norm > (later if position else first) * a.norm:
                    names.append(name)
        return names

    if names := varying(Kind.WEIGHTS, 0):
        return f"the initial values of {names[0]}"
    pairs = zip(reference.record.ranks[0].steps, again.record.ranks[0].steps, strict=True)
    for own, other in pairs:
        step = f"step {own.number + 1}"
        if own.batch != other.batch:
            return f"the data of {step}"
        if names := varying(Kind.OUTPUT, own.number):
            return f"the output of {report.module(names[0])} in {step}"
        # Later, a gradient that is all round-off differs if any earlier bit has.
        least = len(own.gradients) // 2 if own.number else 0
        if len(names := varying(Kind.GRADIENT, own.number)) > least:
            return f"the gradient of {names[0]} in {step}"
    for position in range(max(map(len, reference.values[Kind.TRACKED].values()), default=0)):
        if names := varying(Kind.TRACKED, position):
            return f"the tracked value {names[0]}"
    return None
