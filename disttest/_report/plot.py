"""The page's plot of differences against their round-off, on a logarithmic axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from disttest._report import page

_LOWEST, _HIGHEST = -9, 3


class Point(NamedTuple):
    """One row of a plot. Its sizes are relative."""

    label: str
    difference: float
    round_off: float
    limit: float


def markup(title: str, points: Sequence[Point]) -> object:
    powers = [_power(size) for point in points for size in point[1:] if size]
    low, high = math.floor(min(powers, default=_LOWEST)) - 1, math.ceil(max([*powers, 0]))

    def place(size: float) -> float:
        """As a percentage of the axis."""
        return round(100 * (_power(size) - low) / (high - low), 1) if size else 0

    ticks = [(place(10.0**power), f"1e{power}") for power in range(high, low, -1)]
    rows = [(point, *map(place, point[1:])) for point in points]
    return page.macros().plot(title, ticks, rows)


def _power(size: float) -> float:
    return min(_HIGHEST, max(_LOWEST - 9, math.log10(size)))
