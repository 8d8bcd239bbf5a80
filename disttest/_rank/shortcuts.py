"""Spares each rank two of pytest's costs. A pytest that lacks these parts is left as it is."""

from __future__ import annotations

import logging
from typing import Any

import _pytest.logging
from _pytest.fixtures import FixtureManager

_attached: dict[logging.Handler, list[logging.Logger]] = {}


class _LastingCapture:
    """Stands in for pytest's `catching_logs`, but leaves the handler attached.

    pytest adds and removes two handlers, in each phase of each test, on every logger that does not
    propagate. torch has dozens of those, and that took half of a small test's time.
    """

    def __init__(self, handler: logging.Handler, level: int | None = None) -> None:
        self._handler = handler
        self._level = level

    def __enter__(self) -> logging.Handler:
        handler, root = self._handler, logging.getLogger()
        everything: Any = root.manager.loggerDict.values()
        wanted = [root, *[each for each in everything if not getattr(each, "propagate", True)]]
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
        if self._level is not None:
            logging.getLogger().setLevel(self._root_level)


def install(logging_plugin: Any) -> None:
    module: Any = _pytest.logging
    original = module.catching_logs
    if "attached_loggers" in getattr(original, "__slots__", ()) and logging_plugin is not None:
        lasting = (logging_plugin.caplog_handler, logging_plugin.report_handler)

        def catching_logs(handler: logging.Handler, level: int | None = None) -> object:
            return (_LastingCapture if handler in lasting else original)(handler, level)

        module.catching_logs = catching_logs
    # This only warns, which the controller has done, and is most of a session's start-up.
    FixtureManager._check_for_wrapped_fixture = lambda *_: None  # type: ignore[method-assign]
