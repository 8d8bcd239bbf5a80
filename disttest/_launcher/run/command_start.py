"""Starts the command, with few imports, so that it need not wait for pytest's."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import NamedTuple

from disttest import _backends
from disttest._attach.mailbox import Listener, Settings
from disttest._config.options import BadArgument, Options
from disttest._platform import processes, run_marks
from disttest._platform.scratch import Scratch


class StartedCommand(NamedTuple):
    """The command's process, and the socket at which its ranks queue."""

    pid: int
    listener: Listener
    time: float


class CommandStarter:
    """The owner of the command's processes and folder. Make it before any variable is changed."""

    def __init__(self, caller: int, signal_mask: set[int]) -> None:
        self.caller = caller
        """The id of disttest's first process."""
        self._signal_mask = signal_mask
        self._variables = dict(os.environ)
        self._holdings = contextlib.ExitStack()
        self._started: StartedCommand | None = None

    def start(self, options: Options) -> StartedCommand:
        """Only the first call that succeeds starts it. Raises BadArgument if it cannot be run."""
        if self._started is None:
            assert options.program is not None
            self._holdings.callback((scratch := Scratch.create()).remove)
            real = (each for each in options.backends if each != _backends.DRY_RUN.name)
            settings = Settings(True, options.sanitize, options.seed, next(real, None))
            listener = Listener.create(scratch.root / "jobs", settings)
            self._holdings.enter_context(listener.socket)
            pid = self._spawn(options.program.arguments, listener)
            self._holdings.callback(processes.end_descendants)
            self._started = StartedCommand(pid, listener, time.time())
        return self._started

    def close(self) -> None:
        self._holdings.close()

    def _spawn(self, words: list[str], listener: Listener) -> int:
        processes.adopt_orphans()
        mark = {run_marks.VARIABLE: os.environ.get(run_marks.VARIABLE, "")}
        try:
            return os.posix_spawnp(
                words[0],
                words,
                self._variables | listener.mailbox.variables(self._variables) | mark,
                setsigmask=self._signal_mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
            )
        except OSError as error:
            raise BadArgument(
                f"cannot run {words[0]}: {error.strerror}. If it is a script, check its first "
                "line, or name its interpreter before it"
            ) from None
