"""Under --single-process, keeps the session that lists the tests out of the other one's way.

A conftest's pytest_sessionstart runs in both, and may take a fixed port.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Generator

import pytest

from disttest._platform import process_table


class SessionHooks:
    """The plugin that finishes the conftests' session early, if its start took hold of anything."""

    def __init__(self) -> None:
        self._children: set[int] = set()
        self._holds_anything = False

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        children, sockets = _children(), process_table.sockets_of(os.getpid())
        result = yield
        self._children = _children() - children
        self._holds_anything = bool(
            self._children or process_table.sockets_of(os.getpid()) - sockets
        )
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # xdist's workers are children too, and its own process runs no test.
        if self._holds_anything and not session.config.pluginmanager.has_plugin("dsession"):
            _finish_conftests(session)
            self._end_children()
        return (yield)

    def _end_children(self) -> None:
        if finalizers := sys.modules.get("multiprocessing.util"):
            finalizers._run_finalizers(0)  # A pool would replace the workers that are killed.
        for pid in self._children & _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _children() -> set[int]:
    return process_table.helpers_of([os.getpid()])


def _finish_conftests(session: pytest.Session) -> None:
    given = {"session": session, "exitstatus": pytest.ExitCode.OK}
    for hook in reversed(session.config.hook.pytest_sessionfinish.get_hookimpls()):
        is_conftest = os.path.basename(getattr(hook.plugin, "__file__", "")) == "conftest.py"
        is_plain = not (hook.wrapper or hook.hookwrapper)
        if is_conftest and is_plain and hasattr(hook.plugin, "pytest_sessionstart"):
            finish = hook.function
            hook.function = lambda *_: None  # type: ignore[misc]
            finish(*(given[name] for name in hook.argnames))
