"""Tells the controller how a rank ends, since only the rank's launcher gets its exit code."""

from __future__ import annotations

import ctypes
import dis
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import unittest
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from disttest._attach import mailbox
from disttest._attach.rank import pools, ray_workers
from disttest._platform import frames, processes
from disttest._platform.ownership import Owner, is_user, owner_of
from disttest._protocol import commands, events
from disttest._rank import exceptions
from disttest._trace.journal import Journal

_LONGEST_TEXT = 1 << 16


class Endings:
    """The hooks for a crash, a signal, an exception and each way to exit."""

    def __init__(
        self, send: Callable[[object], None], journal: Journal, leave: Callable[[], None]
    ) -> None:
        self._send = send
        self._journal = journal
        self._leave = leave
        self.task_error: events.Raised | None = None
        """What the last task raised, in a worker of a Pool. The pool's owner may expect it."""
        pools.on_result.append(self._note_task)
        self._stack_file: int | None = None
        self._top_level: list[FrameType] = []
        """The frames that the main thread leaves last, outermost first. They hold no locals."""
        self._has_raised = False
        self._exit: events.Raised | None = None
        """The call of sys.exit that has ended the program, if it was for a failure."""

    def watch(self, folder: Path) -> Path:
        """Returns a new file for the stacks."""
        path = folder / f"stack-{os.urandom(8).hex()}"
        self._exit, self._code_file = None, path.with_suffix(".exit")
        main = sys._current_frames().get(threading.main_thread().ident or 0)
        *inner, outermost = frames.outward(main or sys._getframe())
        modules = [each for each in inner if each.f_code.co_name == "<module>"]
        self._top_level = [outermost, *modules[-1:]]
        if self._stack_file is None:
            self._stack_file = os.open(os.devnull, os.O_WRONLY)
            self._install(self._stack_file)
        self._write_stacks_to(path)
        return path

    def left_target(self, error: BaseException) -> None:
        """For what the target of a multiprocessing.Process has raised."""
        if not isinstance(error, SystemExit):
            self._fail(self._raised(error))
        elif error.code and not isinstance(cause := error.__context__, unittest.SkipTest):
            # So mp.spawn hands on an exception, and torch's harness skips. A bare 1 is an error.
            is_for_parent = cause is not None or (isinstance(error.code, int) and error.code != 1)
            self._fail(self._raised(cause or error), is_for_parent)

    def at_exit(self) -> mailbox.Exiting | None:
        """SystemExit has ended the program if its outermost frame never returned."""
        if self._has_raised or not self._top_level or _has_returned(self._top_level[0]):
            return None
        if self._exit is not None:
            self._fail(self._exit)
        elif not ray_workers.is_worker():
            _write_exit_code_to(self._code_file)
            return mailbox.Exiting(self._code_file, frames.site_of(self._top_level[-1]))
        return None

    def _note_task(self, error: BaseException | None) -> None:
        self.task_error = None if error is None else self._raised(error)

    def _install(self, stack_file: int) -> None:
        faulthandler.enable(stack_file)
        for number in (commands.STACK_SIGNAL, signal.SIGTERM):
            faulthandler.register(number, stack_file, chain=True)
        os.register_at_fork(after_in_child=lambda: self._write_stacks_to(os.devnull))
        show_exception, leave, leave_at_once = sys.excepthook, sys.exit, os._exit

        def excepthook(kind: Any, error: BaseException, steps: Any) -> None:
            self._has_raised = True
            self._fail(self._raised(error))
            show_exception(kind, error, steps)

        def exit(status: Any = None, /) -> NoReturn:
            is_main = threading.current_thread() is threading.main_thread()
            failure = self._exiting(status, sys._getframe(1)) if is_main else None
            try:
                leave(status)
            except SystemExit as error:
                if failure:
                    note = functools.partial(setattr, self, "_exit", failure)
                    vars(error)["_disttest"] = _IfUncaught(sys._getframe(1), note)
                raise

        def _exit(status: int) -> NoReturn:
            try:
                if failure := self._exiting(status, sys._getframe(1)):
                    self._fail(failure)
                self._leave()
            finally:
                leave_at_once(status)

        sys.excepthook, sys.exit, os._exit = excepthook, exit, _exit

    def _write_stacks_to(self, path: Path | str) -> None:
        with open(path, "ab") as file:
            os.dup2(file.fileno(), self._stack_file or 0, inheritable=False)

    def _exiting(self, status: object, caller: FrameType) -> events.Raised | None:
        """A library's exit is left out: it may only pass a failure on, as pytest's does."""
        if status and isinstance(cause := sys.exception(), Exception):
            return self._raised(cause)
        path = caller.f_code.co_filename
        if not status or not (is_user(path) or path.startswith(multiprocessing.__path__[0])):
            return None
        site = frames.site_of(caller)
        return events.Raised("call", "SystemExit", str(status), site, self._journal.length)

    def _fail(self, raised: events.Raised, is_exit_code: bool = False) -> None:
        self._send(raised)
        if raised.class_name != "KeyboardInterrupt":
            self._send(mailbox.Unhandled(is_exit_code))

    def _raised(self, error: BaseException) -> events.Raised:
        shown = traceback.TracebackException.from_exception(error)
        shown.stack[:] = [
            each for each in shown.stack if owner_of(each.filename) is not Owner.HARNESS
        ]
        # What pytest would make of a report that has only text.
        report = {"$report_type": "TestReport", "nodeid": "", "location": ("", None, "")}
        text = "".join(shown.format()).rstrip()[-_LONGEST_TEXT:]
        return events.Raised(
            "call",
            type(error).__name__,
            exceptions.text_of(error)[:_LONGEST_TEXT],
            frames.site_of_exception(error),
            self._journal.length,
            report | {"keywords": {}, "outcome": "failed", "longrepr": text, "when": "call"},
            exceptions.typed(error),
            exceptions.origin_of(error),
        )


class _IfUncaught:
    """An attribute for an exception, which calls back if every frame has passed the exception on.

    It acts when the exception is freed, and so keeps no frame's locals longer than that does.
    """

    def __init__(self, raiser: FrameType, callback: Callable[[], None]) -> None:
        self._calls = {frame: frame.f_lasti for frame in frames.outward(raiser)}
        self._callback = callback

    def __del__(self) -> None:
        if all(frame.f_lasti == at or _has_reraised(frame) for frame, at in self._calls.items()):
            self._callback()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # The exception may be pickled, and frames cannot be.


def _last_instruction(frame: FrameType) -> tuple[str, int]:
    code = frame.f_code.co_code
    return dis.opname[code[frame.f_lasti]], code[frame.f_lasti + 1]


def _has_returned(frame: FrameType) -> bool:
    return _last_instruction(frame)[0].startswith("RETURN")


def _has_reraised(frame: FrameType) -> bool:
    name, argument = _last_instruction(frame)
    return name == "RERAISE" or (name, argument) == ("RAISE_VARARGS", 0)


def _write_exit_code_to(path: Path) -> None:
    """libc gives the code to a handler after Python has shut down, so that must be a C function."""
    open_file = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    if file := open_file(("fopen", processes.libc))(bytes(path), b"we"):
        processes.libc.on_exit(processes.libc.fputc, ctypes.c_void_p(file))
