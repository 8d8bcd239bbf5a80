"""A rank's record of its collectives, in shared memory so that it survives an abort."""

from __future__ import annotations

import ctypes
import enum
import mmap
import os
import threading

_CAPACITY = 1 << 18
_WORD = 8
_HEADER_WORDS = 1
_KIND_BITS = 3
_CLOSE_ON_EXEC = 1
SOURCE_BITS = 16
# The description of a call lasts until this many newer ones have been made.
DESCRIPTIONS_KEPT = 8192


class Entry(enum.IntEnum):
    """The kind of a journal entry, which says what its value means."""

    ISSUED = 0
    """The value is the number of a Call that the rank has described."""
    REFUSED = 1
    """The value is the position of a call that raised before it reached the other ranks."""
    WAITED = 2
    """The value is the position of a call that the rank's CUDA stream now waits for."""
    RECEIVED = 3
    """The value is the position of a receive from any source, above SOURCE_BITS of its sender."""
    DROPPED = 4
    """The value is the position of a send or receive whose handle went before any wait."""
    BATCH = 5
    """The batched calls that follow are launched together. The value means nothing."""
    CONNECTS = 6
    """The value is the position of a call that would have to make its communicator on NCCL."""


class JournalOverflow(Exception):
    """The writer went all round the ring between two reads."""


def create_memory() -> int:
    """The descriptor of an empty journal. It is in no folder, so a full disk cannot harm it."""
    # Through libc, since conda's builds of Python lack os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"disttest-journal", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, (_HEADER_WORDS + _CAPACITY) * _WORD)
    return fd


class Journal:
    """A ring of entries with one writing process and one reading process."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, 0)
        self._words = memoryview(self._memory).cast("q")
        self._lock = threading.RLock()

    @property
    def length(self) -> int:
        return self._words[0]

    def append(self, kind: int, value: int) -> int:
        """Returns the entry's position."""
        words = self._words
        with self._lock:
            position = words[0]
            words[_HEADER_WORDS + position % _CAPACITY] = value << _KIND_BITS | kind
            words[0] = position + 1
        return position

    def read(self, start: int, end: int) -> list[tuple[int, int]]:
        """The kind and the value of each entry in that range of positions."""
        if end - start > _CAPACITY:
            raise JournalOverflow
        words = [self._words[_HEADER_WORDS + at % _CAPACITY] for at in range(start, end)]
        if self.length - start > _CAPACITY:
            raise JournalOverflow
        return [(word & (1 << _KIND_BITS) - 1, word >> _KIND_BITS) for word in words]

    def close(self) -> None:
        self._words.release()
        self._memory.close()
