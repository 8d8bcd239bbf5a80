"""Reads the names that a function's code uses."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType


def names_in(code: CodeType, with_strings: bool = False) -> Iterator[str]:
    """Its globals, attributes and imports in order of first use, then those of the code inside it.

    A string may be a name too, to `getattr`.
    """
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant, with_strings)
        elif with_strings and isinstance(constant, str) and constant.isidentifier():
            yield constant
