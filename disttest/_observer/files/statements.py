"""Reads from a source file what the statements around a file operation do with its outcome."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_LOOKS = ("exists", "lexists", "isdir", "isfile", "islink", "is_dir", "is_file", "is_symlink")
_CHANGES = ("makedirs", "mkdir", "remove", "rename", "replace", "rmtree", "unlink")
_MISSING = ("FileNotFoundError", "FileExistsError", "OSError", "IOError")
_SCOPES = (ast.Module, ast.FunctionDef)
# A longer `try` is not there for one operation.
_LONGEST_TRY = 8


class Statements(NamedTuple):
    """Some kinds of line in one file."""

    tolerant: frozenset[int]
    """An error for a missing file is caught."""
    guards: frozenset[int]
    """A look at a path decides on a change of it, which fails if another process comes first."""
    deciding: frozenset[int]
    """Inside a `while` loop, they may be what ends it."""
    iterated: frozenset[int]
    """They give a `for` loop or a comprehension its items, at once or through a variable."""
    picked_from: frozenset[int]
    """Such a loop takes only the items that the rank's number chooses."""


@functools.lru_cache(256)
def statements_in(path: str) -> Statements:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
    except (SyntaxError, ValueError):  # It has been edited since its import.
        nodes = []
    tolerant = frozenset(line for node in nodes for line in _tolerant_lines(node))
    guards = (node.test.lineno for node in nodes if isinstance(node, ast.If) and _is_guard(node))
    loops = (node for node in nodes if isinstance(node, ast.While))
    deciding = frozenset(line for loop in loops for line in _deciding_lines(loop))
    sources = [each for node in nodes if isinstance(node, _SCOPES) for each in _sources_in(node)]
    iterated = frozenset(line for line, _ in sources)
    picked_from = frozenset(line for line, picks in sources if picks)
    return Statements(tolerant, frozenset(guards) - tolerant, deciding, iterated, picked_from)


def _tolerant_lines(node: ast.AST) -> range:
    if isinstance(node, ast.Try):
        caught = [each.type for each in node.handlers if each.type]
    elif isinstance(node, ast.With):
        caught = [each.context_expr for each in node.items if "suppress" in ast.unparse(each)]
    else:
        return range(0)
    lines = range(node.body[0].lineno, _lines(node.body[-1]).stop)
    is_meant = any(name in _MISSING for each in caught for name in _names(each))
    return lines if is_meant and len(lines) <= _LONGEST_TRY else range(0)


def _is_guard(node: ast.If) -> bool:
    look = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
    calls = [each.value for each in node.body if isinstance(each, ast.Expr)]
    paths = _paths_given(look, _LOOKS)
    return any(paths & _paths_given(each, _CHANGES) for each in calls)


def _paths_given(call: ast.AST, names: tuple[str, ...]) -> set[str]:
    """None for a call with an option, such as `exist_ok`, that may make it safe."""
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return set()
    is_safe = any(each.arg not in ("parents", "mode") for each in call.keywords)
    owner = ast.unparse(call.func.value)
    given = call.args[:1] if owner in ("os", "os.path", "osp", "shutil") else [call.func.value]
    return set(map(ast.unparse, given)) if call.func.attr in names and not is_safe else set()


def _deciding_lines(loop: ast.While) -> Iterator[int]:
    if any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(loop)):
        yield from _lines(loop)
    yield from _lines(loop.test)
    tested = set(_names(loop.test))
    for each in ast.walk(loop):
        if isinstance(each, ast.Assign) and tested.intersection(_names(each.targets[0])):
            yield from _lines(each)


def _sources_in(scope: ast.AST) -> Iterator[tuple[int, bool]]:
    """Each line that gives a loop its items, and whether the loop picks among them."""
    nodes = list(_nodes_in(scope))
    assignments = [each for each in nodes if isinstance(each, ast.Assign)]
    loops = [each for each in nodes if isinstance(each, ast.For | ast.comprehension)]
    for loop in loops:
        if isinstance(loop, ast.For):
            tests = [each.test for each in loop.body if isinstance(each, ast.If)]
        else:
            tests = loop.ifs
        picks = any(_picks(each, set(_names(loop.target))) for each in tests)
        names = set(_names(loop.iter))
        given = [each.value for each in assignments if names.intersection(_names(each.targets[0]))]
        given += (each.iter for each in loops if names.intersection(_names(each.target)))
        yield from ((line, picks) for each in (loop.iter, *given) for line in _lines(each))


def _nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Without those of the functions in it."""
    todo = [scope]
    while todo:
        yield (node := todo.pop())
        todo += (each for each in ast.iter_child_nodes(node) if not isinstance(each, _SCOPES))


def _picks(test: ast.expr, items: set[str]) -> bool:
    words = {getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(test)}
    return not items.isdisjoint(words) and any("rank" in each.lower() for each in words - items)


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names(node: ast.AST) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
