"""The command's process, from just after its start until nothing below it is left."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from disttest._attach.jobs import Jobs
from disttest._evidence.records import Halt, Interrupted, TimedOut
from disttest._launcher.run.command import PASSED_ON
from disttest._platform import descriptors, process_table, processes

_TICK = 0.05
# A signal to the whole group comes twice: directly, and through the first process.
_ECHO_SECONDS = 1.0
# How long what the command has left gets to end by itself, as a `tee` does.
_GRACE_SECONDS = 1.0
# Ranks that it has left go on until they have been idle for this long.
_IDLE_SECONDS = 3.0
_IDLE_LOAD = 0.1
# Another busy process gets this long to turn out to be a rank.
_JOINING_SECONDS = 30.0


class CommandProcess:
    """The command, which shares this process's terminal, streams and process group."""

    def __init__(self, pid: int, jobs: Jobs, caller: int) -> None:
        """The signals in PASSED_ON must be blocked."""
        self.exit_code: int | None = None
        """None also if disttest has ended it."""
        self.halt: Halt | None = None
        self.ranks_left = 0
        """How many ranks it has left behind, which disttest had to end."""
        self._jobs = jobs
        self._pid = pid
        self._caller = caller
        self._direct_signals: dict[int, float] = {}
        self._is_interrupted = False

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while self.exit_code is None and self.halt is None and self._tick():
                if self.exit_code is None and time.monotonic() > deadline:
                    self.halt = TimedOut(timeout)
            if self.halt is not None:
                os.kill(self._pid, signal.SIGSTOP)  # Or it would report its ranks' deaths.
                self._jobs.stop(self.halt)
            elif self.exit_code is not None:
                self._wait_for_what_is_left(deadline)
        finally:
            processes.end_descendants()

    def _tick(self) -> bool:
        """Returns False once a job is stuck."""
        descriptors.readable(self._jobs.filenos(), _TICK)
        while arrived := signal.sigtimedwait(PASSED_ON, 0):
            self._pass_on(arrived.si_signo, arrived.si_pid)
        for pid, code in processes.reap():
            if pid == self._pid:
                self.exit_code = code
        if self.exit_code is None and os.getppid() != self._caller:
            self.halt = Interrupted("disttest was killed")
        return not self._jobs.advance()

    def _pass_on(self, number: int, sender: int) -> None:
        is_direct, now = sender != self._caller, time.monotonic()
        if is_direct:
            self._direct_signals[number] = now
        elif now - self._direct_signals.pop(number, -_ECHO_SECONDS) < _ECHO_SECONDS:
            return
        # A command such as `timeout` leaves the group, which it would have led without disttest.
        if self.exit_code is None and not (is_direct and os.getpgid(self._pid) == os.getpgrp()):
            os.kill(self._pid, number)
        is_heeded = signal.getsignal(number) != signal.SIG_IGN
        if number in processes.STOP_SIGNALS and is_heeded and not self._is_interrupted:
            self._is_interrupted = True
            self._jobs.note_interruption(f"{signal.Signals(number).name} arrived")

    def _wait_for_what_is_left(self, deadline: float) -> None:
        """A script may have put a rank in the background, which is yet to save its model."""
        jobs, last_rank = self._jobs, time.monotonic()
        self._wait_while(processes.has_children, _TICK)
        while processes.has_children() and not jobs.results.is_halted:
            last_rank = time.monotonic() if jobs.members else last_rank
            seconds = _IDLE_SECONDS if jobs.members else _GRACE_SECONDS
            before = process_table.cpu_seconds_below()
            self._wait_while(processes.has_children, seconds)
            has_worked = abs(process_table.cpu_seconds_below() - before) >= _IDLE_LOAD * seconds
            # On a busy machine, a process that has work to do may get little time for it.
            has_worked = has_worked or process_table.is_any_runnable_below()
            is_late = time.monotonic() > min(deadline, last_rank + _JOINING_SECONDS)
            if self._is_interrupted or is_late or not has_worked:
                break
        self.ranks_left = len(jobs.members)

    def _wait_while(self, is_wanted: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while is_wanted() and time.monotonic() < deadline and self._tick():
            pass
