"""Makes one pytest item for each combination of backend and world size."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import pytest

from disttest._controller.plans import PLAN, Plan
from disttest._platform import pytest_private

ORIGINAL = pytest.StashKey[pytest.Item]()


def expand(item: pytest.Item, plans: Sequence[Plan]) -> list[pytest.Item]:
    """The copies only ever carry reports: the ranks run items of their own."""
    return [_copy_for(item, plan) for plan in plans] or [item]


def _copy_for(item: pytest.Item, plan: Plan) -> pytest.Item:
    path, line, title = item.location
    clone = pytest_private.copy_item(item)
    clone.stash[PLAN], clone.stash[ORIGINAL] = plan, item
    if plan.spec.single_process:
        return clone
    combination = plan.spec.name
    is_parametrized = item.name.endswith("]")

    def named(text: str) -> str:
        return f"{text[:-1]}-{combination}]" if is_parametrized else f"{text}[{combination}]"

    clone.name = named(item.name)
    vars(clone)["location"] = (path, line, named(title) if title.endswith(item.name) else title)
    pytest_private.set_nodeid(clone, named(item.nodeid))
    return clone


def amend(item: pytest.Item, **changes: Any) -> None:
    item.stash[PLAN] = dataclasses.replace(item.stash[PLAN], **changes)


def honour_late_marks(item: pytest.Item, marks: Sequence[pytest.Mark]) -> None:
    """A conftest may have picked the item by its combination, which the ranks' items lack."""
    probe = copy.copy(item)
    probe.own_markers, probe.parent = list(marks), None
    if (reason := pytest_private.skip_reason(probe)) is not None:
        amend(item, skip_reason=reason)
    elif (xfail := pytest_private.evaluate_xfail(probe)) and xfail.raises is None:
        amend(item, xfail={"reason": xfail.reason, "strict": xfail.strict, "run": xfail.run})
