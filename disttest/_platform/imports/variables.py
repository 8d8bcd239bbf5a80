"""Shows which environment variables a piece of Python code reads and writes."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

# A copy of os.environ may be used for anything. These modules use only the names that begin so.
_PREFIXES = {"fsspec.config": "FSSPEC_", "ctypes.util": "LD_", "platform": "PATH", "uuid": "PATH"}
_GO_BETWEENS = (__name__, "os", "collections.abc")


class Listener:
    """What is told of each use of os.environ. A value of None is that of an unset variable."""

    def read(self, name: str, value: str | None) -> None:
        pass

    def wrote(self, name: str, value: str | None) -> None:
        pass

    def listed(self, names: list[str]) -> None:
        pass


def apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def prefix_of_interest() -> str:
    """For a Listener: how the names begin that matter to the code which is using os.environ."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return _PREFIXES.get(frame.f_globals.get("__name__", ""), "")


@contextlib.contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Every method of os.environ and os.environb, and os.getenv, goes through these four."""
    kind: Any = type(os.environ)
    get, put, delete, iterate = kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__

    def get_and_tell(self: object, key: Any) -> object:
        try:
            value = get(self, key)
        except KeyError:
            listener.read(os.fsdecode(key), None)
            raise
        listener.read(os.fsdecode(key), os.fsdecode(value))
        return value

    def put_and_tell(self: object, key: Any, value: Any) -> None:
        put(self, key, value)
        listener.wrote(os.fsdecode(key), os.fsdecode(value))

    def delete_and_tell(self: object, key: Any) -> None:
        delete(self, key)
        listener.wrote(os.fsdecode(key), None)

    def iterate_and_tell(self: object) -> object:
        listener.listed(list(map(os.fsdecode, iterate(self))))
        return iterate(self)

    with mock.patch.multiple(
        kind,
        __getitem__=get_and_tell,
        __setitem__=put_and_tell,
        __delitem__=delete_and_tell,
        __iter__=iterate_and_tell,
    ):
        yield
