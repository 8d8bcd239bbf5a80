"""The one format in which a rank records its calls, and the shared memory that holds it."""

from __future__ import annotations

import array
import ctypes
import enum
import mmap
import os
import threading
from collections.abc import Sequence
from os import ftruncate  # By name, or a test's mock would get the call.

_WORD = 8
_KIND_BITS = 4
# The file is a header and then segments. The writer maps one at a time.
_HEADER_BYTES = mmap.ALLOCATIONGRANULARITY
_SEGMENT_ENTRIES = 1 << 16
_SEGMENT_BYTES = _SEGMENT_ENTRIES * _WORD
_CLOSE_ON_EXEC = 1
_PUNCH_HOLE = 3
SOURCE_BITS = 16
# The description of a call lasts until this many newer ones have been made.
DESCRIPTIONS_KEPT = 8192

# conda's builds of Python lack os.memfd_create, and no build has fallocate's modes.
_libc = ctypes.CDLL(None, use_errno=True)


class Entry(enum.IntEnum):
    """The kind of a journal entry. Its value is the position of a call, unless it says else."""

    ISSUED = 0
    """The value is the number of a Call that the rank has described."""
    REFUSED = enum.auto()
    """The call raised before it reached the other ranks."""
    FAILED = enum.auto()
    """The wait for the call raised."""
    WAITED = enum.auto()
    """The rank, or its stream, waits for the call. Written only where calls are replayed."""
    MAY_WAIT = enum.auto()
    """The same, but the rank may be able to go on without the call."""
    RECEIVED = enum.auto()
    """The value is the position of a receive from any source, above SOURCE_BITS of its sender."""
    DROPPED = enum.auto()
    """The handle of the send or receive went before any wait."""
    BATCH = enum.auto()
    """The batched calls that follow are launched together. The value means nothing."""
    CONNECTS = enum.auto()
    """On NCCL, the call would first have to connect the rank to its partners."""
    MAKES_COMMUNICATOR = enum.auto()
    """On NCCL, the call would first have to make its group's communicator."""
    NEW_GROUPS = enum.auto()
    """Some calls of new_group in a row, in a dry run. The value is the number of that run."""


def encode(kind: int, value: int) -> int:
    return value << _KIND_BITS | kind


def decode(word: int) -> tuple[int, int]:
    """The kind and the value of an entry."""
    return word & (1 << _KIND_BITS) - 1, word >> _KIND_BITS


def create_memory() -> int:
    """The descriptor of an empty journal. It is in no folder, so a full disk cannot harm it."""
    fd: int = _libc.memfd_create(b"disttest-journal", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    ftruncate(fd, _HEADER_BYTES)
    return fd


class Journal:
    """A log in shared memory, which outlives a crash of its one writing process.

    It grows while the reader lags, and what has been read is freed. So no entry is ever lost.
    """

    _freed_bytes: int

    def __init__(self, fd: int) -> None:
        """Takes the descriptor over."""
        self._open(fd)

    def start_over(self, fd: int) -> None:
        """Goes on in another, empty journal."""
        os.close(self._fd)
        self._open(fd)

    @property
    def length(self) -> int:
        return self._header[0]

    def append(self, kind: int, value: int) -> int:
        """Returns the entry's position."""
        header = self._header
        with self._lock:
            while (position := header[0]) >= self._mapped_up_to:
                self._map_segment(position // _SEGMENT_ENTRIES)
            self._segment[position % _SEGMENT_ENTRIES] = value << _KIND_BITS | kind
            header[0] = position + 1
        return position

    def read(self, start: int, end: int) -> Sequence[int]:
        """The entries in that range of positions. Earlier ones cannot be read again."""
        if (passed := start // _SEGMENT_ENTRIES * _SEGMENT_BYTES) > self._freed_bytes:
            _libc.fallocate(self._fd, _PUNCH_HOLE, *map(ctypes.c_int64, (_HEADER_BYTES, passed)))
            self._freed_bytes = passed
        data = os.pread(self._fd, (end - start) * _WORD, _HEADER_BYTES + start * _WORD)
        return array.array("q", data)

    def close(self) -> None:
        self._segment.release()
        self._header.release()
        os.close(self._fd)

    def _open(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._header = memoryview(mmap.mmap(fd, _HEADER_BYTES)).cast("q")
        self._segment = self._header[:0]
        self._mapped_up_to = self._freed_bytes = 0
        self._lock = threading.RLock()

    def _map_segment(self, index: int) -> None:
        offset = _HEADER_BYTES + index * _SEGMENT_BYTES
        ftruncate(self._fd, offset + _SEGMENT_BYTES)
        self._segment = memoryview(mmap.mmap(self._fd, _SEGMENT_BYTES, offset=offset)).cast("q")
        self._mapped_up_to = (index + 1) * _SEGMENT_ENTRIES
