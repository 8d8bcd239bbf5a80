"""Lets a run end in order when the reader of its output goes away, as `head` does."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any


class _ForgivingFile(io.FileIO):
    """Standard output, which discards what it is given once nothing reads it."""

    def __init__(self, on_closed: Callable[[], None]) -> None:
        super().__init__(1, "w", closefd=False)
        self.name = "<stdout>"
        self._on_closed: Callable[[], None] | None = on_closed

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            on_closed, self._on_closed = self._on_closed, None
            if on_closed is not None:
                with contextlib.suppress(OSError):
                    os.write(2, b"disttest: stopping, since nothing reads the output any more\n")
                on_closed()
            return len(data)


def survive(on_closed: Callable[[], None]) -> None:
    """To be called before pytest takes hold of sys.stdout."""
    old = sys.stdout
    if isinstance(old, io.TextIOWrapper) and not old.isatty():
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_ForgivingFile(on_closed)),
            old.encoding,
            old.errors,
            line_buffering=old.line_buffering or old.write_through,
        )
