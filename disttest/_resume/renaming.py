"""Gives a resumed run's parameters the names that they have in the whole run.

A record numbers models as they are first called, and a resumed run may begin with another one.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import TypeVar

from disttest._record.entries import RankStep
from disttest._record.record import RankLog, Record

_Value = TypeVar("_Value")
_MODEL = re.compile(r"^\w+#\d+\.")
_UNNAMED = re.compile(r"optimizer(#\d+)?\.param_groups")


def named_like(whole: Record, resumed: Record) -> Record:
    """Steps pair from the end. A step whose parameters do not pair keeps its names."""
    if len(whole.ranks) == len(resumed.ranks):
        return Record(list(map(_renamed_log, whole.ranks, resumed.ranks)))
    layouts = {tuple(tuple(step.weights) for step in log.steps) for log in whole.ranks}
    if len(layouts) > 1:  # As in a pipeline, whose stages have other layers at another size.
        return resumed
    return Record([_renamed_log(whole.ranks[0], log) for log in resumed.ranks])


def _renamed_log(whole: RankLog, log: RankLog) -> RankLog:
    if not 0 < len(log.steps) <= len(whole.steps):
        return log
    pairs = list(map(_paired_names, log.steps, whole.steps[-len(log.steps) :]))
    end = log.end
    if end is not None:
        end = end._replace(last=end.last._replace(weights=_renamed(end.last.weights, pairs[-1])))
    return dataclasses.replace(log, steps=list(map(_renamed_step, log.steps, pairs)), end=end)


def _paired_names(step: RankStep, like: RankStep) -> dict[str, str]:
    """Both list their parameters in the order of the optimizers, and then of the calls."""
    shapes = [[piece.values.shape for piece in each.weights.values()] for each in (step, like)]
    pairs = dict(zip(step.weights, like.weights, strict=True)) if shapes[0] == shapes[1] else {}
    return pairs if all(map(_may_be_same, pairs, pairs.values())) else {}


def _may_be_same(own: str, other: str) -> bool:
    is_unnamed = _UNNAMED.match(own) or _UNNAMED.match(other)
    return bool(is_unnamed) or _MODEL.sub("", own) == _MODEL.sub("", other)


def _renamed_step(step: RankStep, names: Mapping[str, str]) -> RankStep:
    parts = {name: name.partition(" of ") for name in step.state}
    of_state = {name: key + of + names.get(own, own) for name, (key, of, own) in parts.items()}
    return dataclasses.replace(
        step,
        weights=_renamed(step.weights, names),
        gradients=_renamed(step.gradients, names),
        stepped=_renamed(step.stepped, names),
        settings=_renamed(step.settings, names),
        state=_renamed(step.state, of_state),
        used={names.get(name, name) for name in step.used},
    )


def _renamed(values: Mapping[str, _Value], names: Mapping[str, str]) -> dict[str, _Value]:
    return {names.get(name, name): each for name, each in values.items()}
