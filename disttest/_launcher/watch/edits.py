"""Tells how an edit of a Python file bears on the libraries that are kept imported."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from typing import NamedTuple

_SETS_VARIABLES = re.compile(rb"environ(\[.*\] *=[^=]|\.(set|up|pop)|,)|(set|del|put|dot)env\(")
_IMPORTS = re.compile(rb"(from|import) ")


class Edit(NamedTuple):
    """What an edit has changed, where an import of a kept library would raise no event."""

    sets_variables_differently: bool = False
    removed_imports: frozenset[str] = frozenset()


def compare(old: bytes, new: bytes) -> Edit | None:
    """None if the new source cannot be parsed, and so is likely to be unfinished."""
    removed: set[str] = set()
    if old:  # The first look at a project parses nothing.
        if (after := _imported(new)) is None:
            return None
        removed = (_imported(old) or after) - after
    return Edit(_variable_lines(old) != _variable_lines(new), frozenset(removed))


def _imported(source: bytes) -> set[str] | None:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        names: set[str] = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names.update(each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.update([node.module], (f"{node.module}.{each.name}" for each in node.names))
        return names
    return None


def _variable_lines(source: bytes) -> list[bytes]:
    """The lines that set environment variables, and the imports that come before any of those."""
    lines = source.splitlines() if _SETS_VARIABLES.search(source) else []
    found = [each for each in lines if _SETS_VARIABLES.search(each) or _IMPORTS.match(each)]
    while found and not _SETS_VARIABLES.search(found[-1]):
        found.pop()
    return found
