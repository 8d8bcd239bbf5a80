"""Holds one rank back, so that a missing barrier shows."""

from __future__ import annotations

import threading
from time import sleep  # By name, or a test's mock would get the call.

from disttest._config.hash_seeds import DEFAULT_SEED
from disttest._config.process_context import SKEW_SECONDS
from disttest._torch import groups
from disttest._trace.calls import Call, Family

_AT_THE_START = 0.1
# The shares of the remaining time. What follows a barrier is most likely to rely on the order.
_AFTER_A_BARRIER = 1 / 3
_AFTER_ANOTHER_CALL = 1 / 6
# A pause could make a group with a shorter timeout than this fail.
_SHORT_TIMEOUT = 5.0


class Skew:
    """The pauses of the rank that the seed has picked."""

    def __init__(self, rank: int, size: int, seed: int) -> None:
        self._is_picked = size > 1 and rank == (seed - DEFAULT_SEED) % size
        self._main = threading.get_ident()
        self._left = 0.0
        self._seen: set[object] = set()

    def begin_test(self) -> None:
        self._left, self._seen = SKEW_SECONDS if self._is_picked else 0.0, set()
        self._pause(_AT_THE_START)

    def end_test(self) -> None:
        self._left = 0.0

    def after(self, call: Call) -> None:
        """Pauses only the first time at each line, to keep some time for the later ones."""
        if not self._left or call.point_to_point or threading.get_ident() != self._main:
            return
        if (line := call.site and call.site[:2]) not in self._seen:
            self._seen.add(line)
            is_barrier = call.family in (Family.BARRIER, Family.MONITORED_BARRIER)
            self._pause(self._left * (_AFTER_A_BARRIER if is_barrier else _AFTER_ANOTHER_CALL))

    def _pause(self, seconds: float) -> None:
        timeouts = groups.timeouts().values() if self._left else ()
        if self._left and min(timeouts, default=_SHORT_TIMEOUT) >= _SHORT_TIMEOUT:
            self._left -= seconds
            sleep(seconds)
