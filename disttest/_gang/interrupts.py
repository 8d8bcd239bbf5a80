"""Turns signals into an orderly stop, in which the running test is named and the XML written."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import pytest

from disttest._platform.processes import STOP_SIGNALS

# One Ctrl-C arrives twice: from the terminal, and passed on by the launcher.
_ECHO_SECONDS = 3.0


class Interrupts:
    """The reason, once there is one, for which the run must stop."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._since = 0.0
        self._deferring = False
        self._deadline_reason: str | None = None

    def install(self) -> None:
        """For good, in a process that is ours."""
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._handle)
        os.register_at_fork(after_in_child=self._uninstall)

    def request(self, reason: str) -> None:
        """Ends the run after the running test, or in it if that is on ranks."""
        self.reason = self.reason or reason

    def stop_after(self, seconds: float, reason: str) -> None:
        def expire() -> None:
            self._deadline_reason = reason
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, a signal only sets `reason`."""
        borrowed = {}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    borrowed[number] = signal.signal(number, self._handle)
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            for number, handler in borrowed.items():
                signal.signal(number, handler)

    def _uninstall(self) -> None:
        """A process that a conftest forks must die of a signal as any other does."""
        for number in STOP_SIGNALS:
            if signal.getsignal(number) == self._handle:
                is_keyboard = number == signal.SIGINT
                signal.signal(number, signal.default_int_handler if is_keyboard else signal.SIG_DFL)

    def _handle(self, number: int, frame: object) -> None:
        is_first = self.reason is None
        if is_first:
            self._since = time.monotonic()
            self.reason = self._deadline_reason or f"{signal.Signals(number).name} arrived"
        insists = time.monotonic() - self._since > _ECHO_SECONDS
        if insists or (is_first and not self._deferring):
            raise KeyboardInterrupt(self.reason)


INTERRUPTS = pytest.StashKey[Interrupts]()
