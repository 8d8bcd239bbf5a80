"""Lends the terminal to pdb, one rank and one prompt at a time."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from disttest._platform import descriptors, processes, pytest_private
from disttest._protocol import commands, events
from disttest._rank.link import Link


class _SharedInput(io.TextIOBase):
    """Standard input, read only to the end of a line: the rest may be meant for another rank."""

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        line = b""
        while not line.endswith(b"\n") and (byte := os.read(0, 1)):
            line += byte
        return line.decode(errors="replace")


class Debugger:
    """The plugin that borrows the terminal for each prompt of pdb."""

    def __init__(self, link: Link, rank: int | None) -> None:
        self._link = link
        self._rank = rank
        self._has_terminal = False

    def pytest_enter_pdb(self, pdb: Any) -> None:
        interact = pdb.interaction

        def interaction(*args: Any) -> None:
            with self._terminal():
                interact(*args)

        pdb.interaction = interaction
        if self._rank is not None:
            pdb.prompt = f"(Pdb rank {self._rank}) "

    def post_mortem(self, excinfo: pytest.ExceptionInfo[BaseException], traceback: object) -> None:
        with self._terminal():
            print(f"\n{traceback}")
            pytest_private.post_mortem(excinfo)

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[None]:
        if self._has_terminal:
            yield
            return
        processes.flush_output()
        self._link.send(events.WantsTerminal())
        self._link.expect(commands.GrantTerminal)
        keyboard, screen = self._link.take_fds(2)
        saved, stdin = {fd: os.dup(fd) for fd in range(3)}, sys.stdin
        descriptors.move({0: keyboard, 1: screen, 2: screen})
        if not os.isatty(0):
            sys.stdin = _SharedInput()
        self._has_terminal = True
        try:
            yield
        finally:
            self._has_terminal = False
            processes.flush_output()
            sys.stdin = stdin
            descriptors.move(saved)
            self._link.send(events.ReleasedTerminal())
