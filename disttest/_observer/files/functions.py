"""Watches the functions of the standard library that take a path.

An audit hook would tell neither their outcome nor a look at a path, and slows each `id()`.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable
from os import readlink  # By name, or a test's mock would get the call.
from os import stat as real_stat
from pathlib import Path
from time import monotonic_ns as now
from time import time_ns
from typing import Any

from disttest._observer.files.callers import Caller, caller_at
from disttest._observer.files.log import FileLog, path_of
from disttest._observer.files.native import NativeFiles
from disttest._observer.files.writers import Writers, exists
from disttest._platform import stand_ins
from disttest._torch.hook import hide_from_compiler
from disttest._trace.files import Action

__tracebackhide__ = True

# After so many in one test, reads of files that are older than the test are left out: a data set.
_READS_OF_OLD_FILES = 1000
_Function = Callable[..., Any]


class Files:
    """The wrappers of those functions. Each passes its call on unchanged."""

    def __init__(self, log: FileLog) -> None:
        self._log = log
        self._writers = Writers(log)
        self._reads = self._test_began = 0

    def install(self) -> None:
        for module, names, wrapper in (
            (io, "open", self._open),
            (os, "open", self._open_descriptor),
            (os, "stat lstat access", self._look),
            (os, "utime", self._touch),
            (os, "listdir scandir", self._list),
            (glob, "iglob", self._glob),
            (os, "mkdir", self._make_folder),
            (os, "link symlink", self._link),
            (os, "rename replace", self._rename),
            (os, "remove unlink rmdir", self._remove),
            (shutil, "rmtree", self._remove),
            (fcntl, "flock lockf", self._lock),
        ):
            hide_from_compiler(wrapper.__code__)
            for name in names.split():
                stand_ins.replace(module, name, wrapper)
        stand_ins.share_open()
        for name, start in (("glob", ""), ("rglob", "**/")):
            setattr(Path, name, self._glob_in_folder(getattr(Path, name), start))
        if sys.version_info[:2] == (3, 13):  # Its Path.glob has kept the original.
            glob._StringGlobber.scandir = os.scandir  # type: ignore[attr-defined]
        NativeFiles(self._log, self._writers, self._note_read).install()

    def begin_test(self) -> None:
        self._reads, self._test_began = 0, time_ns()
        self._log.begin_test()

    def end_test(self) -> None:
        self._writers.end_test()
        self._log.is_in_test = False

    def _subject(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], at: int = 0, is_read: bool = False
    ) -> tuple[str, Caller] | None:
        """The path that a wrapper was given and the wrapper's caller, if they are of interest."""
        if not self._log.is_on or any(kwargs.get(key) for key in ("dir_fd", "dst_dir_fd")):
            return None
        named = (kwargs[name] for name in ("file", "path", "dst") if name in kwargs)
        path = path_of(args[at] if len(args) > at else next(named, None))
        if path is None or (is_read and self._is_old_data(path)):
            return None
        caller = caller_at(sys._getframe(1).f_back)
        return caller and (path, caller)

    def _is_old_data(self, path: str) -> bool:
        if self._reads >= _READS_OF_OLD_FILES:
            with contextlib.suppress(OSError, ValueError):
                status = real_stat(path)
                is_old = stat.S_ISREG(status.st_mode) and status.st_ctime_ns < self._test_began
                if is_old:
                    caller = caller_at(sys._getframe(2).f_back)
                    return not (caller and caller.polls(is_look=True))
        return False

    def _note_read(self, path: str, caller: Caller, action: Action = Action.READ) -> None:
        """Before the read, which counts whether or not it finds the path."""
        self._reads += 1
        polls = action is Action.POLL or caller.polls(is_look=action is Action.LIST)
        may_be_missing = caller.globs or (action is not Action.ASSERT and caller.tolerates_absence)
        action = Action.POLL if polls else action
        takes_all = action is Action.LIST and caller.goes_through_listing
        details = {"needs_no_folder": may_be_missing, "takes_all": takes_all}
        self._log.record(action, path, caller, now(), **details)

    def _open(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        # An opener chooses the path, and calls os.open.
        is_plain = isinstance(mode, str) and not kwargs.get("opener")
        is_read = is_plain and "r" in mode and "+" not in mode
        subject = self._subject(args, kwargs, is_read=is_read) if is_plain else None
        if subject is None or is_read:
            if subject:
                self._note_read(*subject)
            return original(*args, **kwargs)
        call = functools.partial(original, *args, **kwargs)
        if "x" in mode:
            return self._create(call, *subject)
        return self._writers.open(call, *subject, Action.WRITE if "w" in mode else Action.APPEND)

    def _open_descriptor(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        flags = args[1] if len(args) > 1 else kwargs.get("flags")
        if isinstance(flags, int) and (subject := self._subject(args, kwargs)):
            if flags & os.O_CREAT:
                call = functools.partial(original, *args, **kwargs)
                return self._create(call, *subject, may_exist=not flags & os.O_EXCL)
            if flags & (os.O_ACCMODE | os.O_DIRECTORY) == os.O_RDONLY:
                self._note_read(*subject)
        return original(*args, **kwargs)

    def _look(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        subject = self._subject(args, kwargs, is_read=True)
        if subject is None or subject[1].learns_nothing:
            return original(*args, **kwargs)
        path, caller = subject
        asserts, began = caller.asserts, now()
        if asserts or caller.polls(is_look=True):
            self._note_read(path, caller, Action.ASSERT if asserts else Action.POLL)
            return original(*args, **kwargs)
        if caller.guards:
            self._log.record(Action.GUARD, path, caller, began)
        if result := original(*args, **kwargs):
            self._reads += 1
            self._log.record(Action.FIND, path, None, began)
        return result

    def _touch(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        began, result = now(), original(*args, **kwargs)
        if subject := self._subject(args, kwargs):
            self._log.record(Action.FIND, subject[0], None, began)
        return result

    def _list(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if subject := self._subject(args if args or kwargs else (os.curdir,), kwargs):
            self._note_read(*subject, Action.LIST)
        return original(*args, **kwargs)

    def _glob(self, original: _Function, /, pathname: Any, **kwargs: Any) -> Any:
        if not kwargs.get("root_dir") and (subject := self._subject((pathname,), kwargs)):
            self._note_glob(*subject)
        return original(pathname, **kwargs)

    def _glob_in_folder(self, original: _Function, start: str) -> _Function:
        def glob_in_folder(folder: Path, pattern: Any, **kwargs: Any) -> Any:
            if subject := self._subject((f"{glob.escape(str(folder))}/{start}{pattern}",), {}):
                self._note_glob(*subject)
            return original(folder, pattern, **kwargs)

        hide_from_compiler(glob_in_folder.__code__)
        return functools.update_wrapper(glob_in_folder, original)

    def _note_glob(self, pattern: str, caller: Caller) -> None:
        if not caller.polls(is_look=True):
            self._log.record(Action.GLOB, pattern, caller, now(), takes_all=not caller.picks)

    def _make_folder(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if (subject := self._subject(args, kwargs)) is None:
            return original(*args, **kwargs)
        maker = subject[1].innermost
        is_python = maker is not subject[1].frame
        makes_parents = is_python and bool(
            maker.f_code.co_name == "makedirs" or maker.f_locals.get("parents")
        )
        return self._create(functools.partial(original, *args, **kwargs), *subject, makes_parents)

    def _link(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        subject = self._subject(args, kwargs, at=1)
        return self._create(call, *subject) if subject else call()

    def _create(
        self,
        call: Callable[[], Any],
        path: str,
        caller: Caller,
        makes_parents: bool = False,
        may_exist: bool = False,
    ) -> Any:
        began = now()
        # Where the call itself tells, no look: a lock may be released between the two.
        is_new = not (may_exist and exists(path))
        record = functools.partial(
            self._log.record, Action.CREATE, path, caller, began, needs_no_folder=makes_parents
        )
        try:
            result = call()
        except OSError as error:
            record(has_failed=not isinstance(error, FileExistsError))
            raise
        record(is_new=is_new)
        return result

    def _rename(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        subject = self._subject(args, kwargs, at=1)
        if not (subject and (source := path_of(args[0] if args else kwargs.get("src")))):
            return original(*args, **kwargs)
        digest, began = self._writers.digest_of(source), now()
        result = original(*args, **kwargs)
        self._log.record(Action.RENAME, *subject, began, source=source, digest=digest)
        return result

    def _remove(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if (subject := self._subject(args, kwargs)) is None:
            return original(*args, **kwargs)
        # rmdir takes only an empty folder, which a program may count on, unless rmtree calls it.
        is_harmless = original.__name__ == "rmdir" and not subject[1].learns_nothing
        # An exception may have taken the rank past its barrier, and is the cause to report.
        is_harmless |= sys.exception() is not None
        began = now()
        try:
            return original(*args, **kwargs)
        finally:
            self._log.record(Action.REMOVE, *subject, began, only_signals=is_harmless)

    def _lock(self, original: _Function, /, file: Any, kind: int, *args: Any) -> Any:
        result = original(file, kind, *args)
        if self._log.is_on and not kind & fcntl.LOCK_UN and caller_at(sys._getframe().f_back):
            descriptor = file if isinstance(file, int) else file.fileno()
            self._log.record(Action.LOCK, readlink(f"/proc/self/fd/{descriptor}"), None, now())
        return result
