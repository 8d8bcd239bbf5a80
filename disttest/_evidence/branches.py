"""Reads the user's source to tell which of two ranks has turned off the common path."""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Sequence

from disttest._trace.calls import Chain, Site

_Choice = ast.If | ast.IfExp | ast.ExceptHandler | ast.match_case
_Scope = ast.For | ast.While | ast.FunctionDef


def conditions_around(chain: Chain) -> int:
    """How many `if` statements of the user's the chain passes through."""
    own = (frame.site for frame in chain if frame.is_users)
    return sum(isinstance(node, ast.If) for site in own for node in _choices_at(site))


def are_alike(one: Chain, other: Chain) -> bool:
    """Whether it is certain that no condition chose between the two."""
    is_chosen = any(_chooses_callee(frame.site) for frame in (*one, *other))
    return not is_chosen and _branches(one) == _branches(other)


def _chooses_callee(site: Site) -> bool:
    """Whether a condition picks what is called on that line, each time that it is called."""
    nodes = [each for each in _nodes_at(site) if site.line in _span(each)]
    for callee in (each.func for each in nodes if isinstance(each, ast.Call)):
        if _has(callee, ast.IfExp | ast.Compare | ast.BoolOp):
            return True
        scopes = [each for each in nodes if isinstance(each, _Scope)]  # The outermost is first.
        if (
            isinstance(callee, ast.Name)
            and scopes
            and _is_assigned_by_choice(callee.id, scopes[-1])
        ):
            return True
    choices = (each for each in nodes if isinstance(each, ast.IfExp))
    return any(_has(each.body, ast.Call) and _has(each.orelse, ast.Call) for each in choices)


def _is_assigned_by_choice(name: str, scope: ast.AST) -> bool:
    def assigns(node: ast.AST) -> bool:
        targets = node.targets if isinstance(node, ast.Assign) else ()
        return any(isinstance(each, ast.Name) and each.id == name for each in targets)

    return any(
        _has(node, ast.IfExp | ast.Compare | ast.Subscript)
        if assigns(node)
        else isinstance(node, _Choice) and any(map(assigns, ast.walk(node)))
        for node in ast.walk(scope)
    )


def _has(tree: ast.AST, kinds: type | types.UnionType) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(tree))


def _span(node: ast.AST) -> range:
    return range(getattr(node, "lineno", 0), getattr(node, "end_lineno", -1) + 1)


def _branches(chain: Chain) -> set[tuple[str, int, bool]]:
    return {
        (frame.site.path, _lines(node).start, frame.site.line in _lines_of_body(node))
        for frame in chain
        for node in _choices_at(frame.site)
    }


def _choices_at(site: Site) -> list[_Choice]:
    choices = (node for node in _nodes_at(site) if isinstance(node, _Choice))
    return [node for node in choices if site.line in _lines(node)]


def _nodes_at(site: Site) -> list[ast.AST]:
    return _nodes_in("".join(linecache.getlines(site.path)))


@functools.lru_cache(maxsize=16)
def _nodes_in(source: str) -> list[ast.AST]:
    try:
        nodes = ast.walk(ast.parse(source))
        return [node for node in nodes if isinstance(node, _Choice | _Scope | ast.Call)]
    except (SyntaxError, ValueError, RecursionError):
        return []


def _lines(node: _Choice) -> range:
    """Those that run only on some condition."""
    if isinstance(node, ast.If | ast.IfExp):
        return range(_lines_of_body(node).start, (node.end_lineno or 0) + 1)
    return _lines_of_body(node)


def _lines_of_body(node: _Choice) -> range:
    body: Sequence[ast.stmt | ast.expr] = [node.body] if isinstance(node, ast.IfExp) else node.body
    return range(body[0].lineno, (body[-1].end_lineno or 0) + 1)
