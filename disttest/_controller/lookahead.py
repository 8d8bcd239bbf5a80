"""The order of the tests, as far as gangs need to know it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from disttest._controller.plans import PLAN, Plan


class Lookahead:
    """The tests that are still to come."""

    def __init__(self, items: Sequence[pytest.Item], is_certain: bool) -> None:
        """It is not certain under xdist, where a worker is given only some of the items."""
        self._items = items
        self._is_certain = is_certain
        self._positions = {item: at for at, item in enumerate(items)}
        self.tests_in_file = collections.Counter(item.path for item in items)

    def next_on_ranks(self, nextitem: pytest.Item | None) -> pytest.Item | None:
        """Looks past tests that are skipped without ranks."""
        following = self._from(nextitem) if nextitem else iter(())
        found = next(following, None)
        return found if self._is_certain or found is nextitem else None

    def tests_for_gang(self, first: pytest.Item, most_files: int | None) -> dict[Path, list[str]]:
        """By file, the node ids of the tests that a gang which starts with `first` can get to."""
        plan = first.stash[PLAN]
        found = {first.path: [plan.nodeid]}
        for item in itertools.islice(self._from(first), 1, None):
            other = item.stash[PLAN]
            is_one_too_many = len(found) == most_files and item.path not in found
            if is_one_too_many or not can_share_gang(plan, other):
                break
            found.setdefault(item.path, []).append(other.nodeid)
        return found

    def _from(self, item: pytest.Item) -> Iterator[pytest.Item]:
        start = self._positions.get(item, len(self._items))
        later = (self._items[at] for at in range(start + 1, len(self._items)))
        planned = itertools.takewhile(
            lambda each: PLAN in each.stash, itertools.chain([item], later)
        )
        return (each for each in planned if each.stash[PLAN].needs_ranks)


def can_share_gang(plan: Plan, other: Plan) -> bool:
    return plan.spec == other.spec and not (plan.has_gang_to_itself or other.has_gang_to_itself)
