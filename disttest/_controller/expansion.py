"""Makes one pytest item for each combination of backend and world size."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import pytest
from _pytest import skipping

from disttest._controller.plans import PLAN, Plan

ORIGINAL = pytest.StashKey[pytest.Item]()


def expand(item: pytest.Item, plans: Sequence[Plan]) -> list[pytest.Item]:
    """The copies only ever carry reports: the ranks run items of their own."""
    return [_copy_for(item, plan) for plan in plans] or [item]


def _copy_for(item: pytest.Item, plan: Plan) -> pytest.Item:
    path, line, title = item.location
    clone = copy.copy(item)
    clone.stash = pytest.Stash()
    clone.stash[PLAN], clone.stash[ORIGINAL] = plan, item
    clone.own_markers = list(item.own_markers)
    clone.user_properties = []
    clone.keywords = type(item.keywords)(clone)  # type: ignore[call-arg]
    clone.keywords.update(item.keywords._markers)  # type: ignore[attr-defined]
    if plan.spec.single_process:
        return clone
    combination = plan.spec.name
    is_parametrized = item.name.endswith("]")

    def named(text: str) -> str:
        return f"{text[:-1]}-{combination}]" if is_parametrized else f"{text}[{combination}]"

    clone.name = named(item.name)
    vars(clone)["location"] = (path, line, named(title) if title.endswith(item.name) else title)
    if hasattr(item, "_id"):  # pytest 9.2
        clone._id = type(item._id).parse(named(item.nodeid))
    else:
        clone._nodeid = named(item.nodeid)  # type: ignore[attr-defined]
    return clone


def amend(item: pytest.Item, **changes: Any) -> None:
    item.stash[PLAN] = dataclasses.replace(item.stash[PLAN], **changes)


def honour_late_marks(item: pytest.Item, marks: Sequence[pytest.Mark]) -> None:
    """A conftest may have picked the item by its combination, which the ranks' items lack."""
    probe = copy.copy(item)
    probe.own_markers, probe.parent = list(marks), None
    if skip := skipping.evaluate_skip_marks(probe):
        amend(item, skip_reason=skip.reason)
    elif (xfail := skipping.evaluate_xfail_marks(probe)) and xfail.raises is None:
        amend(item, xfail={"reason": xfail.reason, "strict": xfail.strict, "run": xfail.run})
