"""A cache of the code that `dataclass` and `namedtuple` generate, kept in `__pycache__`.

Python caches a module's bytecode, but compiles these methods in every process. torch defines so
many that this takes a twelfth of its import. The key is the whole text, so no entry can be stale.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import marshal
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

_compiled: dict[str, CodeType] = {}
"""What the file lacks."""


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """For the import of modules that every run needs. The user's would make the file grow."""
    if "exec" in vars(dataclasses):
        yield
        return
    vars(dataclasses)["exec"] = functools.partial(_run, "exec")
    vars(collections)["eval"] = functools.partial(_run, "eval")
    try:
        yield
    finally:
        vars(dataclasses).pop("exec", None)
        vars(collections).pop("eval", None)


def save() -> None:
    """Writes the file where Python would write a module's bytecode, and only then."""
    if not _compiled or sys.dont_write_bytecode:
        return
    partial = f"{_path()}.{os.urandom(8).hex()}"
    try:
        with open(partial, "xb") as file:
            file.write(marshal.dumps(_saved() | _compiled))
        os.replace(partial, _path())
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def _run(mode: str, text: str, *namespaces: dict[str, Any]) -> object:
    if (code := _saved().get(text) or _compiled.get(text)) is None:
        code = _compiled[text] = compile(text, "<string>", mode, dont_inherit=True)
    return eval(code, *namespaces)


@functools.cache
def _saved() -> dict[str, CodeType]:
    try:
        with open(_path(), "rb") as file:
            return dict(marshal.loads(file.read()))
    except (OSError, EOFError, TypeError, ValueError):
        return {}


def _path() -> str:
    name = f"generated-{importlib.util.MAGIC_NUMBER.hex()}.py"
    return importlib.util.cache_from_source(os.path.join(os.path.dirname(__file__), name))
