"""Decorators that give a function more than one try."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from disttest._config import process_context
from disttest._decorators.arguments import require_count, require_plain_function, wrong_type
from disttest._decorators.outcomes import is_failure
from disttest.errors import DistributedError

__tracebackhide__ = True

_P = ParamSpec("_P")
_R = TypeVar("_R")
_ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]

_ADDRESS_IN_USE = re.compile("[Aa]ddress already in use")
# By name, so that torch need not be loaded.
_CARRIERS_OF_PORT_CLASHES = {
    "ProcessRaisedException",
    "DistNetworkError",
    "DistributedError",
    "OSError",
}


def rerun_on_exception(
    exception_type: _ExceptionTypes = Exception,
    pattern: str | re.Pattern[str] | None = None,
    max_try: int | None = 5,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Tries again after an exception of that type, if a line of its text starts with `pattern`.

    `max_try` counts all calls, and None sets no limit. A test that runs on ranks is rerun on all of
    them; any other function is called again in place. A skip is never retried.
    """
    types = exception_type if isinstance(exception_type, tuple) else (exception_type,)
    if not types or not all(isinstance(t, type) and issubclass(t, BaseException) for t in types):
        raise wrong_type("exception_type", "an exception class or a tuple of them", exception_type)
    regex = None if pattern is None else _compile(pattern)

    def matches(exc: BaseException) -> bool:
        return isinstance(exc, types) and (
            regex is None or any(regex.match(line) for line in str(exc).split("\n"))
        )

    return _rerun_if(matches, max_try)


def rerun_if_retryable(max_try: int | None = 5) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Like rerun_on_exception, for the failures whose DistributedError kind is retryable."""
    return _rerun_if(lambda exc: DistributedError.from_exception(exc).is_retryable(), max_try)


def rerun_if_address_is_in_use() -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Five tries for a function whose store, or whose spawned ranks, found their port taken."""

    def matches(exc: BaseException) -> bool:
        classes = {base.__name__ for base in type(exc).__mro__}
        return bool(classes & _CARRIERS_OF_PORT_CLASHES and _ADDRESS_IN_USE.search(str(exc)))

    return _rerun_if(matches, max_try=5)


def _compile(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise wrong_type("pattern", "a regular expression or None", pattern)
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"pattern must be a regular expression, not {pattern!r}: {error}"
        ) from None


def _rerun_if(
    matches: Callable[[BaseException], bool], max_try: int | None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    if max_try is not None:
        require_count("max_try", max_try)

    def decorate(func: Callable[_P, _R]) -> Callable[_P, _R]:
        require_plain_function("a rerun decorator", func)
        # One for each function: a helper that shares a test's decorator still retries in place.
        policy = process_context.RetryPolicy(lambda exc: is_failure(exc) and matches(exc), max_try)

        @functools.wraps(func)
        def retrying(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if policy in process_context.current.gang_retries:
                # A retry by this rank alone would put the collectives out of step.
                return func(*args, **kwargs)
            tries = itertools.count(1)
            while True:
                try:
                    return func(*args, **kwargs)
                except BaseException as exc:
                    if (tried := next(tries)) == max_try or not policy.accepts(exc):
                        raise
                    _announce(func, exc, tried, max_try)

        inner = getattr(func, process_context.RETRY_ATTRIBUTE, ())
        setattr(retrying, process_context.RETRY_ATTRIBUTE, (*inner, policy))
        return retrying

    return decorate


def _announce(func: object, exc: BaseException, tried: int, max_try: int | None) -> None:
    name = getattr(func, "__qualname__", repr(func))
    limit = "" if max_try is None else f" of {max_try}"
    first_line = str(exc).strip().partition("\n")[0]
    print(f"Retrying {name}: try {tried}{limit} raised {type(exc).__name__}: {first_line}")
    sys.stdout.flush()
    if process_context.current.on_retry is not None:
        process_context.current.on_retry(exc)
