"""The one place through which a rank's file operations and signals go to the controller."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable
from os import fsdecode, getcwd, readlink  # By name, or a test's mock would get the call.
from os.path import isabs, join, normpath
from pathlib import Path
from time import monotonic_ns as now
from typing import Any, Literal

from disttest._observer.files.callers import Caller
from disttest._observer.handles import Handles
from disttest._torch import groups
from disttest._trace.files import Action, FileOperation, Mark, Moment, Signal

_NO_FILES = ("/dev/", "/proc/", "/sys/")
_FILES_IN_MEMORY = "/dev/shm/"
_MOST_POLLS_KEPT = 1024
Saver = Literal["torch", "safetensors"]

instances: list[FileLog] = []
"""The last is this rank's, for a feature that is loaded later."""


class FileLog:
    """The sender of those events, while a test runs."""

    def __init__(self, handles: Handles, send: Callable[[object], None]) -> None:
        self.is_in_test = False
        self.around_native_save: Callable[[Any, Saver], contextlib.AbstractContextManager[None]]
        """A feature's context for the whole of such a save, which is given the file's name."""
        self.around_native_save = lambda name, saver: contextlib.nullcontext()
        self._handles = handles
        self._send = send
        self._host = ""
        self._sent = 0
        self._polls: set[Hashable] = set()
        instances.append(self)

    @property
    def is_on(self) -> bool:
        return self.is_in_test and self._handles.is_active

    @property
    def progress(self) -> Hashable:
        """A value that changes with each call and each event."""
        return self._handles.journal.length, self._sent

    def begin_test(self) -> None:
        if not self._host:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii")
            self._host = boot[:8] + readlink("/proc/self/ns/mnt")
        self._polls.clear()
        self.is_in_test = True

    def record(
        self, action: Action, path: str, caller: Caller | None, began: int, **details: Any
    ) -> None:
        if self._is_news(path if action is Action.POLL else None):
            if caller is not None and caller.is_lock:
                details["only_signals"] = True
            site, beside_rpc = caller and caller.site, groups.rpc_is_running()
            when = self._moment(began)
            self._send(FileOperation(when, action, path, site, beside_rpc=beside_rpc, **details))

    def signal(self, keys: Iterable[str], began: int, gives: bool, takes: bool) -> None:
        names = tuple(keys)
        if self._is_news(None if gives else names):
            self._send(Signal(self._moment(began), names, gives, takes))

    def mark(self, when: Moment) -> None:
        if self.is_on:
            self._send(Mark(when, (), is_giving=False, is_taking=False))

    def moment(self) -> Moment:
        return self._moment(now())

    def _is_news(self, polled: Hashable) -> bool:
        if not self.is_on or polled in self._polls:
            return False
        if polled is None or len(self._polls) > _MOST_POLLS_KEPT:
            self._polls.clear()
        else:
            self._polls.add(polled)
        self._sent += 1
        return True

    def _moment(self, began: int) -> Moment:
        handles = self._handles
        return Moment(self._host, handles.journal.length, began, now(), handles.in_flight())


def path_of(argument: Any) -> str | None:
    """The absolute path. None for a descriptor, a device, or something that is no path."""
    if not isinstance(argument, str | bytes | os.PathLike):
        return None
    try:
        given = fsdecode(argument)
        path = normpath(given if isabs(given) else join(getcwd(), given))
    except (OSError, TypeError):  # The function that was given it will say so.
        return None
    return None if path.startswith(_NO_FILES) and not path.startswith(_FILES_IN_MEMORY) else path
