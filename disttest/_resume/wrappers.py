"""Wraps the functions that change files, in the one run whose changes are kept.

The observer's wrappers tell too little: they leave out descriptors, links and libraries' caches.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from io import FileIO
from os import fstat, lseek, readlink  # By name, or a test's mock would get the call.
from os.path import realpath
from typing import Any

from disttest._observer.files.log import Saver
from disttest._platform import stand_ins
from disttest._platform.stand_ins import StandIn
from disttest._resume.changes import Kind
from disttest._resume.writer import Writer
from disttest._torch.hook import hide_from_compiler
from disttest._trace.files import Moment

__tracebackhide__ = __passes_calls_on__ = True

_Function = Callable[..., Any]
# The names of the arguments that have the source and the path, and of their folders' descriptors.
_ONE, _TWO = (("path", "dir_fd"),), (("src", "src_dir_fd"), ("dst", "dst_dir_fd"))
_CHANGERS = {
    "mkdir": (Kind.MAKE_FOLDER, _ONE),
    "symlink": (Kind.SYMLINK, (("src", ""), ("dst", "dir_fd"))),
    "link": (Kind.HARD_LINK, _TWO),
    **dict.fromkeys(("rename", "replace"), (Kind.RENAME, _TWO)),
    **dict.fromkeys(("remove", "unlink", "rmdir"), (Kind.REMOVE, _ONE)),
}


class Wrappers:
    """Those of the functions that change files. Each passes its call on unchanged."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._now = writer, writer.log.moment
        self._sizes: dict[int, int] = {}
        """By descriptor, the known size of each file that this rank began."""

    def install(self) -> None:
        wrappers = [(io, "open", self._open), (os, "open", self._open_descriptor)]
        wrappers += [(os, "write", self._write_descriptor)]
        wrappers += [(os, name, self._change) for name in _CHANGERS]
        replaced = {}
        for module, name, wrapper in wrappers:
            hide_from_compiler(wrapper.__code__)
            original = getattr(module, name)
            stand_in = stand_ins.replace(module, name, wrapper)
            replaced[id(original)] = replaced[id(inspect.unwrap(original))] = stand_in
        for title, each in list(sys.modules.items()):  # Some have imported them by name.
            is_foreign = title.partition(".")[0] not in ("disttest", "posix", "_io")
            names = vars(each) if is_foreign and type(each) is type(os) else {}
            names.update({key: new for key, old in names.items() if (new := replaced.get(id(old)))})
        stand_ins.share_open()
        self._writer.log.around_native_save = self._native_save

    def _path_of(self, descriptor: int) -> str | None:
        return self._writer.inside(readlink(f"/proc/self/fd/{descriptor}"))

    def _resolved(self, given: Any, folder: int | None = None) -> str | None:
        """The relative path. A link at its end is not followed."""
        with contextlib.suppress(OSError, TypeError, ValueError):
            start = "" if folder is None else readlink(f"/proc/self/fd/{folder}")
            parent, name = os.path.split(os.path.join(start, os.fsdecode(given)).rstrip(os.sep))
            return self._writer.inside(os.path.join(realpath(parent), name))
        return None

    def _change(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        kind, parameters = _CHANGERS[original.__name__]
        given: list[Any] = [*args, *(kwargs.get(name) for name, _ in parameters[len(args) :])]
        pairs = zip(given, parameters, strict=False)
        *sources, path = (self._resolved(each, kwargs.get(key)) for each, (_, key) in pairs)
        source = "" if kind is Kind.SYMLINK or not sources else sources[0]
        if not (path or source):
            return original(*args, **kwargs)
        self._writer.threads.hold_back()
        when = self._now()
        try:
            result = original(*args, **kwargs)
        except FileExistsError:
            if path and kind is Kind.MAKE_FOLDER:  # It might have been the first.
                self._writer.note(when, kind, path)
            raise
        if path and source is None:
            self._writer.note_arrival(when, path)
        elif path:
            source = os.fsdecode(given[0]) if kind is Kind.SYMLINK else source
            self._writer.note(when, kind, path, source=source)
        elif source and kind is Kind.RENAME:
            self._writer.note(when, Kind.REMOVE, source)
        return result

    def _open(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        if not isinstance(mode, str) or {*mode}.isdisjoint("wax+"):
            return original(*args, **kwargs)
        given = args[0] if args else kwargs.get("file")
        if self._resolved(given):
            self._writer.threads.hold_back()
        when, file = self._now(), original(*args, **kwargs)
        buffer = getattr(file, "buffer", file)
        raw = getattr(buffer, "raw", buffer)
        if isinstance(raw, FileIO) and (path := self._path_of(descriptor := raw.fileno())):
            if not isinstance(given, int) and not kwargs.get("opener"):
                self._note_open(when, descriptor, path, "w" in mode)
            for name, wrapper in (("write", self._write), ("truncate", self._truncate)):
                setattr(raw, name, StandIn(wrapper, getattr(raw, name), descriptor))
            raw.close = StandIn(self._close, raw.close, raw)  # type: ignore[method-assign]
        return file

    def _open_descriptor(self, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        flags = args[1] if len(args) > 1 else kwargs.get("flags")
        when, descriptor = self._now(), original(*args, **kwargs)
        if flags and flags & (os.O_CREAT | os.O_TRUNC) and (path := self._path_of(descriptor)):
            self._note_open(when, descriptor, path, bool(flags & os.O_TRUNC))
        return descriptor

    def _note_open(self, when: Moment, descriptor: int, path: str, empties: bool) -> None:
        self._sizes.pop(descriptor, None)
        if (empties or not fstat(descriptor).st_size) and not _appends(descriptor):
            self._sizes[descriptor] = 0
        self._writer.note(when, Kind.RESIZE if empties else Kind.CREATE, path)

    def _write_descriptor(self, original: _Function, descriptor: int, data: Any) -> int:
        return self._write(functools.partial(original, descriptor), descriptor, data)

    def _write(self, original: _Function, descriptor: int, data: Any) -> int:
        if (path := self._catch_up(descriptor)) is None:
            return original(data)  # type: ignore[no-any-return]
        when = self._now()
        if count := original(data):
            end = lseek(descriptor, 0, os.SEEK_CUR)
            if descriptor in self._sizes:
                self._sizes[descriptor] = max(end, self._sizes[descriptor])
            kind = Kind.APPEND if _appends(descriptor) else Kind.WRITE
            written = memoryview(data).cast("B")[:count]
            self._writer.note(when, kind, path, written, offset=end - count)
        return count  # type: ignore[no-any-return]

    def _truncate(self, original: _Function, descriptor: int, *args: Any) -> Any:
        path, when, size = self._catch_up(descriptor), self._now(), original(*args)
        if path is not None:
            self._sizes.pop(descriptor, None)
            self._writer.note(when, Kind.RESIZE, path, size=size)
        return size

    def _close(self, original: _Function, raw: FileIO) -> None:
        if not raw.closed:
            self._catch_up(raw.fileno())
            self._sizes.pop(raw.fileno(), None)
        for name in ("write", "truncate", "close"):
            vars(raw).pop(name, None)
        original()

    def _catch_up(self, descriptor: int) -> str | None:
        """Notes what NumPy or the kernel's copy has written through it, and returns its path."""
        with contextlib.suppress(OSError):
            if (path := self._path_of(descriptor)) and descriptor in self._sizes:
                known, end = self._sizes[descriptor], lseek(descriptor, 0, os.SEEK_CUR)
                if known < end <= fstat(descriptor).st_size:
                    self._sizes[descriptor] = end
                    real = f"/proc/self/fd/{descriptor}"
                    self._writer.note_contents(self._now(), real, path, known)
            return path
        return None

    @contextlib.contextmanager
    def _native_save(self, name: Any, saver: Saver) -> Iterator[None]:
        real = realpath(os.fsdecode(name))
        if (path := self._writer.inside(real)) is None:
            yield
            return
        self._writer.threads.hold_back()
        with self._writer.alone_with(path):
            when = self._now()
            yield
            if saver == "safetensors":
                self._writer.note_safetensors(when, real, path)
            else:  # A peer that has waited for the file may have seen it before its bytes.
                self._writer.note(when, Kind.RESIZE, path)
                self._writer.note_contents(self._now(), real, path)


def _appends(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)
