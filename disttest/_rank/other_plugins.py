"""What a rank does so that other people's pytest plugins work on it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from disttest._protocol import commands
from disttest._rank.outcomes import SKIPS, Outcomes
from disttest._testing import source_tree

__tracebackhide__ = True

_LONGEST_EXAMPLE = 500


def adapters(config: pytest.Config, order: commands.Fork, outcomes: Outcomes) -> list[object]:
    """Only those that are needed, since each hook costs every test some time."""
    found: list[object] = [_Timeout()]
    found += [_Hypothesis(order.seed, outcomes)] if order.size > 1 else []
    found += [_Syrupy()] if "_syrupy" in vars(config) else []
    return found


class _Timeout:
    """The adapter for pytest-timeout, whose limit the controller enforces and explains."""

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        return None if settings.func_only else True


class _Syrupy:
    """The adapter for syrupy, which takes the tests that one rank ran for the whole suite."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        snapshots = vars(item.config)["_syrupy"]
        if any(snapshots._queued_snapshot_writes.values()):
            # Now, since the rank may be killed later; and in turn, since each rewrites the file.
            with source_tree.locked(item.path):
                snapshots.flush_snapshot_write_queue()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        vars(session.config)["_syrupy"]._selected_items.clear()
        return (yield)


class _Hypothesis:
    """The adapter that has Hypothesis run the same examples on every rank, and each only once."""

    def __init__(self, seed: int, outcomes: Outcomes) -> None:
        self._seed = seed
        self._outcomes = outcomes

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        hypothesis = sys.modules.get("hypothesis")
        if hypothesis is None:
            return
        function = _function_of(item)
        own = getattr(function, "_hypothesis_internal_use_settings", None)
        if item.config.getoption("hypothesis_seed", None) is None:
            # A seed also turns off the database, which each rank would read and write for itself.
            is_fixed = (own or hypothesis.settings.default).derandomize
            hypothesis.core.global_force_seed = None if is_fixed else self._seed
        if own is not None and hypothesis.is_hypothesis_test(function):
            # One rank's clock must not decide anything.
            suppressed = {*own.suppress_health_check, hypothesis.HealthCheck.too_slow}
            vars(function)["_hypothesis_internal_use_settings"] = hypothesis.settings(
                own, deadline=None, suppress_health_check=suppressed
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        hypothesis, function = sys.modules.get("hypothesis"), _function_of(item)
        if hypothesis is None or not hasattr(function, "hypothesis"):
            return (yield)
        handle = function.hypothesis
        inner = handle.inner_test
        if not inspect.iscoroutinefunction(inner):
            handle.inner_test = self._stopping_at_first_failure(function, hypothesis.errors)
        try:
            return (yield)
        finally:
            handle.inner_test = inner

    def _stopping_at_first_failure(self, function: Any, errors: Any) -> Callable[..., Any]:
        """Shrinking on the rank that failed would issue calls that the others do not."""
        inner = function.hypothesis.inner_test
        examples = getattr(function, "hypothesis_explicit_examples", ())
        expected = tuple(each.raises for each in examples if getattr(each, "raises", None))
        failures: list[BaseException] = []

        @functools.wraps(inner)
        def run_example(*args: Any, **kwargs: Any) -> Any:
            if failures:
                raise failures[0]
            try:
                return inner(*args, **kwargs)
            except (*SKIPS, errors.HypothesisException):
                raise
            except (Exception, pytest.fail.Exception) as error:
                if not isinstance(error, expected):
                    failures.append(error)
                    error.add_note(f"Hypothesis's example, not shrunk: {_shown(kwargs)}")
                    self._outcomes.raised(error, "call")
                raise

        return run_example


def _function_of(item: pytest.Item) -> Any:
    test = getattr(item, "obj", None)
    return getattr(test, "__func__", test)


def _shown(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={repr(value)[:_LONGEST_EXAMPLE]}" for name, value in arguments.items()
    )
