"""Takes a rank out of a test that has failed elsewhere, so that it can still tear down."""

from __future__ import annotations

import itertools
import signal
import threading
from collections.abc import Callable
from types import FrameType

from disttest._platform import frames
from disttest._platform.ownership import Owner, owner_of
from disttest._protocol import events

_SIGNAL = signal.SIGRTMIN + 8


class Cancelled(BaseException):
    """The end of a test that has failed on another rank. Not an Exception, so that it gets out."""


class Cancellation:
    """The signal by which the monitor raises Cancelled in the main thread."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._main = threading.get_ident()
        signal.signal(_SIGNAL, self._handle)

    def obey(self, command: object) -> None:
        signal.pthread_kill(self._main, _SIGNAL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # The harness must not be cut short. A rank that does not answer is killed.
        kept = (each for each in frames.outward(frame) if "__cancellable__" not in each.f_globals)
        owners = (owner_of(each.f_code.co_filename) for each in kept)
        if Owner.USER in itertools.takewhile(lambda owner: owner is not Owner.HARNESS, owners):
            self._send(events.Unwinding())
            raise Cancelled("the test has failed on another rank")
