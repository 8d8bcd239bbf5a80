"""Says how far a long dry run has come."""

from __future__ import annotations

import sys
from collections.abc import Callable

import pytest

_FIRST_AFTER = 2.0
_INTERVAL_ON_TERMINAL = 0.5
_INTERVAL_IN_LOG = 10.0
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """A line that is rewritten on a terminal, and repeated now and then anywhere else."""

    def __init__(self, item: pytest.Item, size: int, clock: Callable[[], float]) -> None:
        config = item.config
        self._name = item.name
        self._size = size
        self._clock = clock
        self._start = clock()
        self._due = self._start + _FIRST_AFTER
        self._has_written = False
        is_worker = hasattr(config, "workerinput")
        self._terminal = None if is_worker else config.pluginmanager.get_plugin("terminalreporter")
        self._rewrites = self._terminal is not None and self._terminal.isatty()

    def show(self, done: int) -> None:
        if (now := self._clock()) < self._due or not done:
            return
        self._due = now + (_INTERVAL_ON_TERMINAL if self._rewrites else _INTERVAL_IN_LOG)
        left = (now - self._start) / done * (self._size - done)
        text = f"disttest: dry run: {done} of {self._size} ranks, about {left:.0f} s left"
        if self._terminal is None:
            print(f"{text} in {self._name}", file=sys.stderr, flush=True)
            return
        if not self._has_written:
            self._terminal.write("\n")
        self._has_written = True
        self._terminal.write(_CLEAR_LINE + text if self._rewrites else f"{text}\n", flush=True)

    def end(self) -> None:
        if self._has_written and self._rewrites and self._terminal is not None:
            self._terminal.write(_CLEAR_LINE, flush=True)
