"""Ends a rank as Python would end a program, and reports what goes wrong on the way."""

from __future__ import annotations

import atexit
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from disttest._platform import frames

_FINALIZERS: Any = weakref.finalize


def drop_inherited_exit_handlers() -> None:
    """They are the launcher's. Those that Python registers only once are set up to work again."""
    atexit._clear()
    atexit.register(logging.shutdown)
    drop_finalizers()
    _FINALIZERS._registered_with_atexit = False


def drop_finalizers() -> None:
    """Keeps the `weakref.finalize` objects that exist by now from being called at exit."""
    for info in list(_FINALIZERS._registry.values()):
        info.atexit = False


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
    if finalizers := sys.modules.get("multiprocessing.util"):
        finalizers._run_finalizers(0)  # They remove its semaphores from /dev/shm.


class Ending:
    """A rank's last moments, after its last test."""

    def __init__(self, report: Callable[[BaseException], None]) -> None:
        self._report = report

    def watch_threads(self) -> None:
        """From now on no test is there to be charged with a thread's exception, so the end is."""
        threading.excepthook = self._thread_raised

    def join_threads(self) -> None:
        self.watch_threads()
        threading._shutdown()  # type: ignore[attr-defined]

    def run_exit_handlers(self) -> None:
        sys.unraisablehook = self._handler_raised
        run_exit_handlers()

    def _thread_raised(self, seen: threading.ExceptHookArgs) -> None:
        error, is_daemon = seen.exc_value, seen.thread is None or seen.thread.daemon
        if error is None or is_daemon or isinstance(error, SystemExit):
            threading.__excepthook__(seen)
        else:
            self._report(error)

    def _handler_raised(self, seen: Any) -> None:
        # A library's handler may well trip over what the test has removed, and Python goes on.
        error = seen.exc_value and seen.exc_value.with_traceback(seen.exc_traceback)
        if "atexit" in (seen.err_msg or "") and error and frames.site_of_exception(error):
            self._report(error)
        else:
            sys.__unraisablehook__(seen)
