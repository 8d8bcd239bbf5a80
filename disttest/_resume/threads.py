"""The threads that save in the background, as those of `async_save` do."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic, sleep  # By name, or a test's mock would get the call.

from disttest._platform import frames
from disttest._trace.calls import Site

# A thread is held back until the main one waits for it, or takes no step for so many seconds.
_LONGEST_STEP = 0.25
_LONGEST_SAVE = 10.0
_TICK = 0.005
# A thread whose innermost frame is in one of these waits for another, or for a task.
_WAITING_MODULES = ("threading", "concurrent.futures.thread")


class Threads:
    """The watch on those of one rank."""

    def __init__(self, steps: Callable[[], int]) -> None:
        self._steps = steps
        self._origins = weakref.WeakKeyDictionary[threading.Thread, Site | None]()
        self._is_test_over = False
        start = threading.Thread.start

        def note_and_start(thread: threading.Thread) -> None:
            self._origins[thread] = self.site()
            start(thread)

        threading.Thread.start = note_and_start  # type: ignore[method-assign, assignment]

    def site(self) -> Site | None:
        """The user's line. In a library's thread, that which started it."""
        return frames.site_of(sys._getframe()) or self._origins.get(threading.current_thread())

    def hold_back(self) -> None:
        """Lets the main thread get ahead, as a slow disk would: that is the order which hurts."""
        main, steps = threading.main_thread(), None
        while is_in_background() and steps != (steps := self._steps()):
            _wait_until(lambda: self._is_test_over or _is_waiting(main), _LONGEST_STEP)

    def wait_until_idle(self) -> None:
        """Python would finish a save that the test has not waited for, so it is part of the run."""
        self._is_test_over = True
        savers = [each for each in list(self._origins) if not each.daemon]
        _wait_until(lambda: all(map(_is_waiting, savers)), _LONGEST_SAVE)


def is_in_background() -> bool:
    return threading.current_thread() is not threading.main_thread()


def _is_waiting(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    # `start` waits too, but only until the new thread runs.
    is_starting = any(each.f_code.co_qualname == "Thread.start" for each in frames.outward(frame))
    return frame is None or (
        frame.f_globals.get("__name__") in _WAITING_MODULES and not is_starting
    )


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """It must hold twice in a row, since a thread that has been woken still looks asleep."""
    deadline, held = monotonic() + seconds, False
    while not (held & (held := condition())) and monotonic() < deadline:
        sleep(_TICK)
