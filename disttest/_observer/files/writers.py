"""Takes a digest of the bytes that a rank writes, which the file may never hold unmixed."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator
from io import FileIO
from os import fstat, lseek, readlink  # By name, or a test's mock would get the call.
from os import stat as real_stat
from time import monotonic_ns as now
from typing import Any

from disttest._observer.files.callers import Caller, caller_at
from disttest._observer.files.log import FileLog, path_of
from disttest._platform.stand_ins import StandIn
from disttest._trace.files import Action

__tracebackhide__ = True

_CHUNK = 1 << 20
_DIGESTS_KEPT = 64


class Writers:
    """The watch on files that are open for writing."""

    def __init__(self, log: FileLog) -> None:
        self._log = log
        self._open: dict[int, _OpenFile] = {}
        self._digests: dict[str, Hashable] = {}
        """Of the files that were closed last, for a rename."""

    def end_test(self) -> None:
        while self._open:
            _, file = self._open.popitem()
            if file.is_replaced:
                self.note_close(file.path, file.digest())

    def open(self, call: Callable[[], Any], path: str, caller: Caller, action: Action) -> Any:
        with self.opening(path, caller, action):
            file = call()
        buffer = getattr(file, "buffer", file)
        replaces = action is Action.WRITE
        # Only a buffer is sure to close its raw file, and so to undo the cycle that this makes.
        if type(buffer) not in (io.BufferedWriter, io.BufferedRandom):
            if replaces:
                self.note_close(path, None)
        elif stat.S_ISREG(fstat((raw := buffer.raw).fileno()).st_mode):
            self._open[id(raw)] = _OpenFile(raw, path, self._log.progress, _copied_by(caller))
            self._open[id(raw)].is_replaced = replaces
            raw.write, raw.close = StandIn(self._write, raw), StandIn(self._close, raw)
        return file

    def digest_of(self, path: str) -> Hashable:
        """For a file or a symbolic link that is this rank's own."""
        with contextlib.suppress(OSError, ValueError):
            return readlink(path)
        return self._digests.pop(path, None) or _checksum(path)

    @contextlib.contextmanager
    def opening(self, path: str, caller: Caller, action: Action) -> Iterator[None]:
        self._digests.pop(path, None)
        began, has_failed = now(), True
        mode = _mode(path)
        try:
            yield
            has_failed = False
        finally:
            is_pipe = stat.S_ISFIFO(mode)
            details = {"is_new": not mode, "has_failed": has_failed}
            self._log.record(Action.CREATE if is_pipe else action, path, caller, began, **details)

    def _write(self, raw: FileIO, data: Any) -> int:
        file, began = self._open.get(id(raw)), now()
        count = FileIO.write(raw, data)
        if file is not None and count:
            file.add(memoryview(data).cast("B")[:count])
            if file.progress != self._log.progress:
                if caller := caller_at(sys._getframe().f_back):
                    self._log.record(Action.FLUSH, file.path, caller, began)
                file.progress = self._log.progress
        return count

    def _close(self, raw: FileIO) -> None:
        if (file := self._open.pop(id(raw), None)) and file.is_replaced:
            self.note_close(file.path, file.digest())
        for name in ("write", "close"):
            vars(raw).pop(name, None)
        FileIO.close(raw)

    def note_close(self, path: str, digest: Hashable) -> None:
        if len(self._digests) >= _DIGESTS_KEPT:
            self._digests.clear()
        self._digests[path] = digest
        self._log.record(Action.CLOSE, path, None, now(), digest=digest)


class _OpenFile:
    """The checksum of what has been written to one file."""

    def __init__(self, raw: FileIO, path: str, progress: Hashable, copied: str | None) -> None:
        self.path = path
        self.is_replaced = True
        """False if it keeps bytes that it had, so that the checksum is not the whole file's."""
        self.progress = progress
        """The rank's, when it last reported a write."""
        self._descriptor = raw.fileno()
        self._copied = copied
        self._size = self._checksum = 0

    def add(self, data: memoryview) -> None:
        self._size += len(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def digest(self) -> Hashable:
        """None if native code has written to the descriptor, as NumPy does."""
        if self._copied is not None:
            return _checksum(self._copied)
        with contextlib.suppress(OSError):
            if lseek(self._descriptor, 0, os.SEEK_CUR) <= self._size:
                return self._size, self._checksum
        return None


def exists(path: str) -> bool:
    return bool(_mode(path))


def _mode(path: str) -> int:
    try:
        return real_stat(path).st_mode
    except (OSError, ValueError):
        return 0


def _copied_by(caller: Caller) -> str | None:
    """The source, if shutil is opening the copy. It has the kernel move the bytes."""
    frame = caller.innermost
    is_copy = frame is not caller.frame and frame.f_code.co_name == "copyfile"
    return path_of(frame.f_locals.get("src")) if is_copy else None


def _checksum(path: str) -> Hashable:
    size = checksum = 0
    if stat.S_ISREG(_mode(path)):
        with contextlib.suppress(OSError), FileIO(path) as file:
            while chunk := file.read(_CHUNK):
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
            return size, checksum
    return None
