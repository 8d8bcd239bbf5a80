"""What ranks give to torch.distributed.checkpoint, and the keys on which they disagree."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple

from disttest._trace.calls import Site

Item = tuple[str, tuple[int, ...]]
"""A key, and the offsets of a shard. A checkpoint has one value for each."""
_MOST_CONFLICTS = 16


class Saved(NamedTuple):
    """One rank's part in a save."""

    number: tuple[str, int]
    """The group's name, and how many saves the rank has begun on it."""
    members: tuple[int, ...]
    site: Site | None
    digests: Mapping[Item, bytes]


class SaveConflict(NamedTuple):
    """A save in which ranks gave different values for some items."""

    site: Site | None
    sides: Mapping[Item, list[list[int]]]
    """For each such item, the ranks that gave each value."""


class Saves:
    """The saves that some member has yet to make."""

    def __init__(self) -> None:
        self._conflicts: dict[Site | None, SaveConflict] = {}
        """The first at each line."""
        self._waiting: dict[object, dict[int, Saved]] = {}

    def note(self, rank: int, saved: Saved) -> None:
        parts = self._waiting.setdefault(key := (saved.number, saved.members), {})
        parts[rank] = saved
        if len(parts) == len(saved.members):
            self._compare(dict(sorted(self._waiting.pop(key).items())))

    def take_conflicts(self) -> list[SaveConflict]:
        """Ends a step."""
        conflicts, self._conflicts = self._conflicts, {}
        return list(conflicts.values())

    def _compare(self, parts: Mapping[int, Saved]) -> None:
        values: dict[Item, dict[bytes, list[int]]] = collections.defaultdict(dict)
        for rank, part in parts.items():
            for item, digest in part.digests.items():
                values[item].setdefault(digest, []).append(rank)
        sides = {item: list(ranks.values()) for item, ranks in values.items() if len(ranks) > 1}
        if sides and len(self._conflicts) < _MOST_CONFLICTS:
            site = parts[min(parts)].site
            self._conflicts.setdefault(site, SaveConflict(site, sides))
