"""A quicker way to keep pytest's log handlers attached."""

from __future__ import annotations

import logging
from itertools import compress, repeat
from operator import not_
from typing import Any

_attached: dict[logging.Handler, list[logging.Logger]] = {}
_entered: list[logging.Logger] = []


class LastingLogCapture:
    """A stand-in for pytest's `catching_logs` that leaves the handler attached.

    pytest adds and removes two handlers, in each phase of each test, on every logger that does not
    propagate. torch has dozens of those, and that took half of a small test's time.
    """

    def __init__(self, handler: logging.Handler, level: int | None = None) -> None:
        self._handler = handler
        self._level = level

    def __enter__(self) -> logging.Handler:
        handler, root = self._handler, logging.getLogger()
        # pytest enters one capture straight after another, and the loggers are the same for both.
        self._is_outer = not _entered
        if self._is_outer:
            # One pass in C: a placeholder has no such attribute, and counts as propagating.
            everything: Any = root.manager.loggerDict.values()
            flags = map(getattr, everything, repeat("propagate"), repeat(True))
            _entered[:] = [root, *compress(everything, map(not_, flags))]
        wanted = list(_entered)
        before = _attached.get(handler, [])
        if wanted != before or not all([handler in each.handlers for each in wanted]):  # noqa: C419
            for logger in before:
                logger.removeHandler(handler)
            for logger in wanted:
                logger.addHandler(handler)
            _attached[handler] = wanted
        if self._level is not None:
            handler.setLevel(self._level)
            self._root_level = root.level
            root.setLevel(min(root.level, self._level))
        return handler

    def __exit__(self, *_: object) -> None:
        if self._is_outer:
            _entered.clear()
        if self._level is not None:
            logging.getLogger().setLevel(self._root_level)
