"""Waits on file descriptors, moves them, and writes through them."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Iterable, Mapping
from pathlib import Path


def readable(fds: Iterable[int | None], seconds: float | None) -> set[int]:
    """Waits until some are, for that long at most. A None among them is passed over."""
    waiter = select.poll()
    for fd in fds:
        if fd is not None:
            waiter.register(fd, select.POLLIN)
    return {fd for fd, _ in waiter.poll(None if seconds is None else seconds * 1000)}


def move(sources: Mapping[int, int]) -> None:
    """Makes each key a copy of its value, and closes the values."""
    for target, source in sources.items():
        os.dup2(source, target)
    for source in set(sources.values()):
        os.close(source)


def append_if_possible(path: Path, data: bytes) -> None:
    """In one write, so that processes can share the file. Not by open(), which a test may mock."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, data)
        finally:
            os.close(fd)
