"""What the controller does so that other people's pytest plugins work with tests on ranks."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

import pytest

PLUGIN_TIMEOUT = pytest.StashKey[float]()


class Adapters:
    """The plugin that tells pytest-timeout and syrupy that a test runs in other processes."""

    def __init__(self, runs_elsewhere: Callable[[pytest.Item], bool]) -> None:
        self._runs_elsewhere = runs_elsewhere

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Its limit becomes the test's own, so that a hang is explained as at any timeout."""
        if not self._runs_elsewhere(item):
            return None
        item.stash[PLUGIN_TIMEOUT] = settings.timeout
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """syrupy deletes the snapshots of each selected test that it has not seen use them."""
        snapshots = vars(session.config).get("_syrupy")
        if snapshots is None:
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            for item in filter(self._runs_elsewhere, getattr(session, "items", ())):
                snapshots._selected_items.pop(item.nodeid, None)
                # Or it takes every snapshot whose name matches -k for a selected test's.
                patch.setattr(session.config.option, "keyword", "")
            return (yield)
