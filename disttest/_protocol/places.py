"""Where ranks are among the nodes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    """One rank's place."""

    node: int
    local_rank: int
    layout: tuple[int, ...]
    """How many ranks each node has."""

    @classmethod
    def of(cls, rank: int, layout: tuple[int, ...]) -> Place:
        node, ranks = next(each for each in enumerate(ranks_by_node(layout)) if rank in each[1])
        return cls(node, rank - ranks.start, layout)

    @property
    def rank(self) -> int:
        return sum(self.layout[: self.node]) + self.local_rank

    @property
    def size(self) -> int:
        return sum(self.layout)

    @property
    def local_size(self) -> int:
        return self.layout[self.node]


class Node(NamedTuple):
    """One node, as reports name it."""

    ranks: range
    host: str = ""
    """Empty for a simulated one."""


def reported_nodes(layout: Sequence[int], hosts: Sequence[str] = ()) -> tuple[Node, ...]:
    """Empty if there is only one. Simulated nodes have no `hosts`."""
    ranks = ranks_by_node(layout)
    return tuple(map(Node, ranks, hosts or [""] * len(ranks))) if len(ranks) > 1 else ()


def ranks_by_node(layout: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate([0, *layout]))))
