"""Lends the controller's terminal to the debugger of one rank at a time."""

from __future__ import annotations

import collections
import sys

import pytest

from disttest._protocol import commands
from disttest._protocol.channel import Channel


class TerminalQueue:
    def __init__(self, config: pytest.Config) -> None:
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._waiting: collections.deque[Channel] = collections.deque()

    @property
    def in_use(self) -> bool:
        return bool(self._waiting)

    def request(self, channel: Channel) -> None:
        self._waiting.append(channel)
        if len(self._waiting) == 1:
            self._grant()

    def release(self, channel: Channel) -> None:
        if channel not in self._waiting:
            return
        had_it = self._waiting[0] is channel
        self._waiting.remove(channel)
        if had_it and self._waiting:
            self._grant()

    def _grant(self) -> None:
        if self._capture is not None:
            self._capture.suspend_global_capture(in_=True)
        sys.stdout.flush()
        self._waiting[0].send(commands.GrantTerminal(), (0, 1))
