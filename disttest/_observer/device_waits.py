"""Tells when a rank that uses NCCL waits for its GPU. Any other rank is left as it is."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable
from time import monotonic  # By name, or a test's mock would get the call.
from types import CodeType, FrameType
from typing import Any

import torch

from disttest._platform import frames
from disttest._torch import hooks

__tracebackhide__ = True

_SIGNAL = signal.SIGRTMIN + 9


class DeviceWaits:
    """The wrappers of `synchronize`, and a signal that shows whether the main thread is stalled.

    `.item()`, `print` and many more wait for the GPU too, in native code. Python runs a signal's
    handler between any two instructions and during a sleep, but not there.
    """

    def __init__(self) -> None:
        self.after_all: Callable[[], None] = lambda: None
        """Told when the program has waited for all the work on its GPU."""
        self._main: int | None = None
        self._codes: list[CodeType | None] = []
        self._asked_at: float | None = None
        with contextlib.suppress(ValueError):  # Ray may join a group outside the main thread.
            signal.signal(_SIGNAL, self._answer)
            signal.siginterrupt(_SIGNAL, False)
            self._main = threading.get_ident()

    def install(self) -> None:
        if not self._codes:
            self._codes = [row.wrap(self._wrap) for row in hooks.DEVICE_WAITS]

    def is_at(self, frame: FrameType) -> bool:
        """Whether a thread with that innermost frame waits for all the work on its GPU."""
        codes = (*self._codes, getattr(torch.cuda.synchronize, "__code__", None))
        return bool(self._codes) and any(each.f_code in codes for each in frames.outward(frame))

    def main_stalled_for(self) -> float:
        """The seconds since the first call of this that the main thread has not answered."""
        if not self._codes or self._main is None:
            return 0.0
        asked_at = self._asked_at
        if asked_at is None:
            self._asked_at = monotonic()
        signal.pthread_kill(self._main, _SIGNAL)
        return 0.0 if asked_at is None else monotonic() - asked_at

    def _answer(self, *_: object) -> None:
        self._asked_at = None

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def synchronize(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self.after_all()
            return original(*args, **kwargs)

        return synchronize
