"""Reads the user's source to tell which of two ranks has turned off the common path."""

from __future__ import annotations

import ast
import linecache

from disttest._protocol.calls import Chain, Site


def conditions_around(chain: Chain) -> int:
    """How many `if` statements of the user's the chain passes through."""
    return sum(_conditions_at(frame.site) for frame in chain if frame.is_users)


def _conditions_at(site: Site) -> int:
    try:
        tree = ast.parse("".join(linecache.getlines(site.path)))
    except (SyntaxError, ValueError, RecursionError):
        return 0
    return sum(
        isinstance(node, ast.If) and node.body[0].lineno <= site.line <= (node.end_lineno or 0)
        for node in ast.walk(tree)
    )
