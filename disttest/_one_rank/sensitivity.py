"""Tells whether a bug could show beside the reference's round-off."""

from __future__ import annotations

import collections
import math

from disttest._record import round_off
from disttest._record.entries import Problem
from disttest._record.round_off import RoundOff
from disttest._record.training import Kind

# A gradient that is halved must show in the first step, and one that is lost or doubled in any.
_LARGEST_LIMIT, _LARGEST_LATER_LIMIT = 0.5, 1.0


def own_differences(
    measured: RoundOff, kind: Kind, position: int
) -> dict[str, round_off.Difference]:
    """Those of the reference from itself, for their limits. Zeros have no relative limit."""
    return {
        name: measured.difference(kind, name, position, copy.values)
        for name in measured.reference.values[kind]
        for copy in measured.reference.copies(kind, name, position)
        if 0 < copy.values.norm < math.inf
    }


def of_tracked(measured: RoundOff) -> dict[str, list[round_off.Difference]]:
    """As `own_differences`, for all the values of each name."""
    return {
        name: [
            measured.difference(Kind.TRACKED, name, position, copy.values)
            for position, (copy,) in series.items()
            if copy.values.finite().norm
        ]
        for name, series in measured.reference.values[Kind.TRACKED].items()
    }


def problem(measured: RoundOff) -> Problem | None:
    """Why an agreement would mean nothing, if it would."""
    return _of_steps(measured) or _of_values(measured)


def _of_steps(measured: RoundOff) -> Problem | None:
    log = measured.reference.record.ranks[0]
    steps = [own_differences(measured, Kind.GRADIENT, step.number) for step in log.steps]
    if steps and not any(steps):
        remedy = "Call backward on a finite loss before each step"
        return Problem("every gradient is zero or not finite", remedy, log.steps[0].site)
    for step, differences in zip(log.steps, steps, strict=True):
        when = f"in step {step.number + 1}"
        sooner = f"Stop after step {step.number}, lower the learning rate, or" * bool(step.number)
        remedy = f"{sooner} train in float32".strip().capitalize()
        finite = (name for name in step.stepped if math.isfinite(step.weights[name].values.norm))
        if lost := [name for name in finite if math.isnan(step.stepped[name].values.norm)]:
            reason = f"{when} {lost[0]} becomes NaN, on one rank too"
            return Problem(reason, "Keep the training finite: NaN agrees with any NaN", step.site)
        largest = _LARGEST_LATER_LIMIT if step.number else _LARGEST_LIMIT
        blind = [name for name, each in differences.items() if each.limit >= largest]
        if 2 * len(blind) > len(differences):
            reason = (
                f"{when} the round-off is so large that no bug could show: "
                f"{differences[blind[0]].round_off:.2g} of the gradient of {blind[0]}"
            )
            return Problem(reason, remedy, step.site)
    return None


def _of_values(measured: RoundOff) -> Problem | None:
    """Each tracked name must say something at least once."""
    entries = collections.defaultdict(list)
    for each in measured.reference.record.ranks[0].tracked:
        entries[each.name].append(each)
    for name, differences in of_tracked(measured).items():
        site = entries[name][0].site
        if all(each.piece.values.is_lost for each in entries[name]):
            reason = f"the tracked value {name} is NaN, or is a large tensor that is not all finite"
            return Problem(
                reason, "Track finite values, such as those of `nan_to_num(0, 0, 0)`", site
            )
        if differences and all(each.limit >= _LARGEST_LIMIT for each in differences):
            reason = f"the round-off is {differences[0].round_off:.2g} of the tracked value {name}"
            return Problem(reason, "Track a value that is not mostly round-off", site)
    return None
