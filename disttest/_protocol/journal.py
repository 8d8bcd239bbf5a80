"""A rank's record of its collectives, in shared memory so that it survives an abort."""

from __future__ import annotations

import enum
import mmap
import threading
from pathlib import Path

_CAPACITY = 1 << 18
_WORD = 8
_HEADER_WORDS = 1
_KIND_BITS = 2


class Entry(enum.IntEnum):
    ISSUED = 0
    """The value is the number of a Call that the rank has described."""
    REFUSED = 1
    """The value is the position of an issue that raised before it reached the other ranks."""
    WAITED = 2
    """The value is the position of an issue that the rank's CUDA stream now waits for."""


class JournalOverflow(Exception):
    """The writer went all round the ring between two reads."""


class Journal:
    """A ring of entries with one writing process and one reading process."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate((_HEADER_WORDS + _CAPACITY) * _WORD)
            self._memory = mmap.mmap(file.fileno(), 0)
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
        words = [self._words[_HEADER_WORDS + at % _CAPACITY] for at in range(start, end)]
        if self.length - start > _CAPACITY:
            raise JournalOverflow
        return [(word & (1 << _KIND_BITS) - 1, word >> _KIND_BITS) for word in words]

    def close(self) -> None:
        self._words.release()
        self._memory.close()
