"""Runs a function once for each of several values, within one test."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from disttest._decorators.arguments import require_name, require_plain_function, wrong_type
from disttest._decorators.outcomes import is_failure

__tracebackhide__ = True

_Parameter = inspect.Parameter
_BY_KEYWORD = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
_BY_POSITION = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_ARGUMENTS_ATTRIBUTE = "_disttest_parameterized"

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxdict = _brief.maxlist = _brief.maxtuple = 30


def parameterize(
    argument: str, values: Iterable[object]
) -> Callable[[Callable[..., object]], Callable[..., None]]:
    """One call runs the function with each value in turn, so one process group serves them all.

    Stacked, the top decorator is the outer loop. The first exception ends the loop.
    """
    require_name("argument", argument, "the name of a parameter")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise wrong_type("values", "a list of values", values)
    cases = list(values)
    if not cases:
        raise ValueError(f"values must not be empty: a test with no {argument} would pass unrun")

    def decorate(func: Callable[..., object]) -> Callable[..., None]:
        require_plain_function("parameterize", func)
        taken: tuple[str, ...] = getattr(func, _ARGUMENTS_ATTRIBUTE, ())
        if argument in taken:
            raise ValueError(f"argument {argument!r} is parameterized twice")
        signature = inspect.signature(func)
        remaining = _without(argument, signature)

        @functools.wraps(func)
        def run_each(*args: Any, **kwargs: Any) -> None:
            if argument in kwargs:
                raise TypeError(f"{argument} is set by parameterize; the caller cannot pass it too")
            args, moved = _clear_of(argument, signature, args)
            for value in cases:
                try:
                    func(*args, **moved, **kwargs, **{argument: value})
                except BaseException as exc:
                    if is_failure(exc):
                        exc.add_note(f"with {argument}={_brief.repr(value)}")
                    raise

        # pytest looks for a fixture for each parameter that it sees.
        run_each.__signature__ = remaining  # type: ignore[attr-defined]
        setattr(run_each, _ARGUMENTS_ATTRIBUTE, (*taken, argument))
        return run_each

    return decorate


def _without(argument: str, signature: inspect.Signature) -> inspect.Signature:
    parameters = list(signature.parameters.values())
    rest = [p for p in parameters if p.name != argument or p.kind not in _BY_KEYWORD]
    if len(rest) == len(parameters) and all(p.kind != _Parameter.VAR_KEYWORD for p in rest):
        raise ValueError(
            f"argument must name a keyword parameter of the function, and {argument!r} is not "
            f"one of {signature}"
        )
    return signature.replace(parameters=rest)


def _clear_of(
    argument: str, signature: inspect.Signature, args: tuple[Any, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turns the positional arguments that would land on or after `argument` into keywords."""
    names = [p.name for p in signature.parameters.values() if p.kind in _BY_POSITION]
    if argument not in names:
        return args, {}
    position = names.index(argument)
    if len(args) >= len(names):
        raise TypeError(f"{argument} is set by parameterize; the caller cannot pass it too")
    return args[:position], dict(zip(names[position + 1 :], args[position:], strict=False))
