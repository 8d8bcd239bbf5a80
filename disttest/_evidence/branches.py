"""Reads the user's source to tell which of two ranks has turned off the common path."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Sequence

from disttest._trace.calls import Chain, Site

_Choice = ast.If | ast.IfExp | ast.ExceptHandler | ast.match_case


def conditions_around(chain: Chain) -> int:
    """How many `if` statements of the user's the chain passes through."""
    own = (frame.site for frame in chain if frame.is_users)
    return sum(isinstance(node, ast.If) for site in own for node in _choices_at(site))


def are_alike(one: Chain, other: Chain) -> bool:
    """Whether it is certain that no condition chose between the two."""
    choices = [node for frame in (*one, *other) for node in _choices_at(frame.site)]
    is_inline = any(isinstance(node, ast.IfExp) for node in choices)
    return not is_inline and _branches(one) == _branches(other)


def _branches(chain: Chain) -> set[tuple[str, int, bool]]:
    return {
        (frame.site.path, _lines(node).start, frame.site.line in _lines_of_body(node))
        for frame in chain
        for node in _choices_at(frame.site)
    }


def _choices_at(site: Site) -> list[_Choice]:
    choices = _choices_in("".join(linecache.getlines(site.path)))
    return [node for node in choices if site.line in _lines(node)]


@functools.lru_cache(maxsize=16)
def _choices_in(source: str) -> list[_Choice]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _Choice)]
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
