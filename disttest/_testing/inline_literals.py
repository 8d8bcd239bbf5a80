"""Rewrites the string literal that a call passes as its expectation.

A running frame knows its place in the file as it was imported, but any rank may have edited the
file since. Edits change only the text of literals, so the Nth literal then is the Nth literal now.
"""

from __future__ import annotations

import ast
import inspect
import os
import string
from pathlib import Path
from types import FrameType
from typing import Any

from disttest._testing import source_tree

_TRIPLE_QUOTES = (b'"""', b"'''", b'r"""', b"r'''")
_WRITABLE = frozenset(string.printable) - {"\r"}
_SOURCE_VARIABLE = "_disttest_source_as_imported"


def remember(module_globals: dict[str, Any], filename: str) -> bytes:
    """The module's source as it was at the first call, which is best made during its import."""
    if _SOURCE_VARIABLE not in module_globals:
        module_globals[_SOURCE_VARIABLE] = Path(filename).read_bytes()
    return bytes(module_globals[_SOURCE_VARIABLE])


def rewrite(caller: FrameType, old: str, new: str) -> None:
    call = inspect.getframeinfo(caller, context=0)
    place = f"{call.filename}:{call.lineno}"
    if not _WRITABLE.issuperset(new):
        raise ValueError(
            f"cannot accept at {place}: an inline expectation takes printable ASCII only, not "
            f"{min(set(new) - _WRITABLE)!r}; use assertExpected"
        )
    path = source_tree.locate(Path(call.filename))
    with source_tree.locked(path):
        imported, current = remember(caller.f_globals, call.filename), path.read_bytes()
        ordinal = _ordinal_of_argument(imported, call, old)
        literals = _literals(ast.parse(current))
        if len(literals) != len(_literals(ast.parse(imported))):
            raise RuntimeError(f"cannot accept at {place}: the file was edited during the run")
        literal = literals[ordinal]
        if literal.value == new:
            return
        if literal.value != old:
            raise AssertionError(
                f"cannot accept two different outputs at {place}: {literal.value!r} and {new!r}; "
                "give each its own call"
            )
        _write_with_backup(path, _with_text(current, literal, new))


def _write_with_backup(path: Path, content: bytes) -> None:
    """The backup holds the file as the user last saved it, whichever processes edit it after."""
    backup = path.with_name(f"{path.name}.bak")
    if not backup.exists() or backup.stat().st_mtime_ns != path.stat().st_mtime_ns:
        source_tree.write(backup, path.read_bytes())
    source_tree.write(path, content)
    # Equal times mark the file as changed by nothing but accepting.
    written = path.stat()
    os.utime(backup, ns=(written.st_atime_ns, written.st_mtime_ns))


def _literals(tree: ast.AST) -> list[ast.Constant]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def _span(source: bytes, literal: ast.Constant) -> slice:
    lines = source.splitlines(keepends=True)

    def offset(line: int | None, column: int | None) -> int:
        assert line is not None and column is not None, "parsed nodes have ends"
        return sum(map(len, lines[: line - 1])) + column

    return slice(
        offset(literal.lineno, literal.col_offset),
        offset(literal.end_lineno, literal.end_col_offset),
    )


def _ordinal_of_argument(source: bytes, call: inspect.Traceback, text: str) -> int:
    tree = ast.parse(source)
    end = call.positions and (call.positions.end_lineno, call.positions.end_col_offset)
    arguments = [
        argument
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
        if isinstance(argument, ast.Constant)
        and argument.value == text
        and source[_span(source, argument)].startswith(_TRIPLE_QUOTES)
    ]
    if not arguments:
        raise RuntimeError(
            f"cannot accept at {call.filename}:{call.lineno}: the call does not pass its "
            "expectation as a triple-quoted literal; a helper that passes one on needs skip=1"
        )
    return _literals(tree).index(arguments[-1])


def _with_text(source: bytes, literal: ast.Constant, text: str) -> bytes:
    span = _span(source, literal)
    old = source[span].decode()
    import expecttest  # Only accepting needs it.

    new, _ = expecttest.replace_string_literal(old, 1, old.count("\n") + 1, text)
    if ast.literal_eval(f"({new})") != text:
        raise RuntimeError(f"cannot accept at line {literal.lineno}: write it as one literal")
    return source[: span.start] + new.encode() + source[span.stop :]
