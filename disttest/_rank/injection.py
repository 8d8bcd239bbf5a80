"""Carries out the faults that a test has planned for this rank."""

from __future__ import annotations

import signal
from collections.abc import Callable
from os import getpid, kill  # By name, like sleep, or a test's mock would get the call.
from time import sleep
from typing import Any

from disttest._observer.interceptors import Invocation, Proceed
from disttest._platform import processes
from disttest._protocol import events
from disttest._protocol.events import FaultKind

__tracebackhide__ = True


class Injector:
    """The interceptor that counts a rank's calls, and strikes when a fault is due."""

    def __init__(
        self, rank: int, send: Callable[[object], None], before_death: Callable[[], None]
    ) -> None:
        self._rank = rank
        self._send = send
        self._before_death = before_death
        self._issued = 0
        self._due: list[tuple[int, events.Fault]] = []

    def plan(self, fault: events.Fault) -> None:
        self._send(events.FaultPlanned(fault))
        if fault.rank != self._rank:
            return
        if fault.at_collective is None:
            self._strike(fault)
        else:
            self._due.append((self._issued + fault.at_collective, fault))

    def end_test(self) -> None:
        self._due.clear()

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        self._issued += 1
        for due, fault in self._due:
            if due == self._issued:
                self._strike(fault)
        return proceed(invocation)

    def _strike(self, fault: events.Fault) -> None:
        self._send(events.FaultFired(fault))
        if fault.kind is FaultKind.DELAY:
            sleep(fault.seconds)
            return
        self._before_death()
        processes.flush_output()
        # Its connections stay open and its calls in flight end, so that no peer sees an error.
        while fault.kind is FaultKind.KILL_JOB:
            sleep(3600)
        while True:  # A frozen rank stays so, even if a shell resumes the whole job.
            kill(getpid(), signal.SIGKILL if fault.kind is FaultKind.KILL else signal.SIGSTOP)
