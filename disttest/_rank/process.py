"""Gives a newly forked rank its own environment, output and way of showing its stack."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from typing import NoReturn

from disttest._config import environment
from disttest._platform import descriptors, processes
from disttest._platform.imports.inherited import INHERITED
from disttest._protocol import commands
from disttest._rank import ending

_LINE_BUFFERED = 1


class RankEnvironment:
    """The process of a rank, as the operating system sees it."""

    def __init__(self, order: commands.Fork) -> None:
        self._is_child = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_child", True))
        self._exit = os._exit
        if order.is_alone or not INHERITED.held:  # Or its holder has done this, before its imports.
            environment.enter(order.holder.variables, order.holder.inherits_variables)
            ending.drop_inherited_exit_handlers()
        elif not order.holder.inherits_variables:
            os.environ.update(order.holder.variables)  # They name the running test.
        if order.rank is not None:  # What a single_process test starts runs as it would without us.
            _schedule_as_batch()
        _redirect_output(order.files)
        self._stack_file = os.open(order.files.stack, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.record_last_stack()
        os._exit = self._exit_with_stack

    def record_last_stack(self) -> None:
        """faulthandler needs no GIL. With `chain`, the signal then ends the process."""
        faulthandler.enable(self._stack_file)
        for number in (commands.STACK_SIGNAL, signal.SIGTERM):
            faulthandler.register(number, self._stack_file, chain=True)

    def end_if_child(self) -> None:
        """A child that a test forked, and that ran on past it, must not speak for the rank."""
        if self._is_child:
            self._exit(1)

    def leave(self, code: int) -> NoReturn:
        """Skips the interpreter's shutdown, which takes seconds once torch is loaded."""
        processes.flush_output()
        self._exit(code)

    def _exit_with_stack(self, status: int) -> NoReturn:
        if not self._is_child:
            faulthandler.dump_traceback(self._stack_file)
        self._exit(status)


def _schedule_as_batch() -> None:
    """Keeps the rank's threads from preempting others when they wake. Their share of CPU stays.

    gloo's socket thread spins while another thread has a connection's lock (`Pair::handleEvents`).
    With few cores it has often just preempted that thread, and so spins for a whole time slice.
    """
    with contextlib.suppress(OSError):  # A sandbox may refuse, which costs only time.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _redirect_output(files: commands.RankFiles) -> None:
    log = os.open(files.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    descriptors.move({0: os.open(os.devnull, os.O_RDONLY), 1: log, 2: log})
    # Whatever is still in a buffer when a rank dies is lost.
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    libc = processes.libc
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
