"""Lends the controller's terminal to the debugger of one rank at a time."""

from __future__ import annotations

import collections
import sys

import pytest

from disttest._gang.member import Member


class TerminalQueue:
    """The ranks that want the terminal. The first one has it."""

    def __init__(self, config: pytest.Config) -> None:
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._waiting: collections.deque[Member] = collections.deque()

    @property
    def in_use(self) -> bool:
        return bool(self._waiting)

    def request(self, member: Member) -> None:
        self._waiting.append(member)
        if len(self._waiting) == 1:
            self._grant()

    def release(self, member: Member) -> None:
        if member not in self._waiting:
            return
        had_it = self._waiting[0] is member
        self._waiting.remove(member)
        if had_it and self._waiting:
            self._grant()

    def _grant(self) -> None:
        if self._capture is not None:
            self._capture.suspend_global_capture(in_=True)
        sys.stdout.flush()
        self._waiting[0].lend_terminal()
