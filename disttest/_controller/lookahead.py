"""The order of the tests, as far as gangs need to know it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from disttest._controller.plans import PLAN, Plan


class Lookahead:
    def __init__(self, items: Sequence[pytest.Item], is_certain: bool) -> None:
        """It is not certain under xdist, where a worker is given only some of the items."""
        self._items = items
        self._is_certain = is_certain
        self._positions = {item: at for at, item in enumerate(items)}

    def next_on_ranks(self, nextitem: pytest.Item | None) -> pytest.Item | None:
        """Looks past tests that are skipped without ranks."""
        following = self._from(nextitem) if nextitem else iter(())
        found = next(following, None)
        return found if self._is_certain or found is nextitem else None

    def files_for_gang(self, first: pytest.Item, most: int | None) -> list[Path]:
        """Those of the tests that a gang which starts with `first` can go on to."""
        plan = first.stash[PLAN]
        paths = {first.path: None}
        for item in self._from(first):
            if len(paths) == most or not can_share_gang(plan, item.stash[PLAN]):
                break
            paths[item.path] = None
        return list(paths)

    def _from(self, item: pytest.Item) -> Iterator[pytest.Item]:
        start = self._positions.get(item, len(self._items))
        later = (self._items[at] for at in range(start + 1, len(self._items)))
        planned = itertools.takewhile(
            lambda each: PLAN in each.stash, itertools.chain([item], later)
        )
        return (each for each in planned if each.stash[PLAN].needs_ranks)


def can_share_gang(plan: Plan, other: Plan) -> bool:
    return plan.spec == other.spec and not (plan.has_gang_to_itself or other.has_gang_to_itself)
