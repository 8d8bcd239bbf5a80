"""Checks on what a decorator is given, made when it is applied and not when the test runs."""

from __future__ import annotations

import inspect
import operator
from typing import Any


def _hint(value: object) -> str:
    # `@decorator` in place of `@decorator(...)` hands the test over as the first argument.
    return " (are the decorator's parentheses missing?)" if inspect.isfunction(value) else ""


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {value!r}{_hint(value)}")


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    expected = f"a whole number, {minimum} or more"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, expected, value)
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be {expected}, not {value!r}")


def require_name(name: str, value: object, expected: str) -> None:
    if not isinstance(value, str):
        raise wrong_type(name, expected, value)
    if not value:
        raise ValueError(f"{name} must be {expected}, not an empty string")


def require_plain_function(user: str, func: object) -> None:
    """Refuses what would pass without having run: a call does not execute its body."""
    if inspect.isclass(func) or not callable(func):
        raise TypeError(f"{user} takes a function or method, not {func!r}")
    if (
        inspect.iscoroutinefunction(func)
        or inspect.isgeneratorfunction(func)
        or inspect.isasyncgenfunction(func)
    ):
        raise TypeError(f"{user} takes a plain function, not the async or generator {func!r}")
