"""Every use of a private pytest API."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import pytest
from _pytest import cacheprovider, capture, debugging, fixtures, junitxml, python, runner, skipping
from _pytest import logging as pytest_logging
from _pytest._code.code import ExceptionChainRepr, ReprFileLocation, ReprTracebackNative
from _pytest.assertion.rewrite import AssertionRewritingHook
from _pytest.config import ConftestImportFailure, get_config
from _pytest.mark import KeywordMatcher
from _pytest.mark.expression import Expression
from _pytest.pathlib import import_path

from disttest._platform.lasting_log_capture import LastingLogCapture

_MANY_PARAMETERS = 256


def run_phases(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Runs a test's set-up, call and teardown."""
    runner.runtestprotocol(item, nextitem=nextitem)


def tear_down(last: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Finishes the fixtures that `last` left set up in this process and `nextitem` cannot use."""
    last.session._setupstate.teardown_exact(nextitem)


def fixture_definitions(item: pytest.Item) -> Mapping[str, Sequence[Any]]:
    """The test's fixtures by name, with the overriding definition last."""
    info = getattr(item, "_fixtureinfo", None)  # A plugin's own kind of item may have none.
    return info.name2fixturedefs if info else {}


@contextlib.contextmanager
def only_parameters(metafunc: pytest.Metafunc, ids: Collection[str]) -> Iterator[None]:
    """Around `pytest_generate_tests`, spares pytest most work on the other sets of parameters."""
    resolve: Any = metafunc._resolve_parameter_set_ids
    wanted = "\n".join(ids)

    def resolve_wanted(names: object, given: object, sets: Any, *args: Any, **kwargs: Any) -> Any:
        # All are named first, since a name may depend on the index or on the other values.
        with _without_unused_id_hook(metafunc.config):
            found = resolve(names, given, sets, *args, **kwargs)
        if given is not None or not isinstance(sets, list) or len(sets) < _MANY_PARAMETERS:
            return found
        kept = [at for at, name in enumerate(found) if not isinstance(name, str) or name in wanted]
        sets[:] = [sets[at] for at in kept]
        return [found[at] for at in kept]

    vars(metafunc)["_resolve_parameter_set_ids"] = resolve_wanted
    yield
    calls = metafunc._calls
    calls[:] = [call for call in calls if call.id in ids] or calls


@contextlib.contextmanager
def _without_unused_id_hook(config: pytest.Config) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        if not config.hook.pytest_make_parametrize_id.get_hookimpls():
            patch.setattr(python.IdMaker, "_idval_from_hook", lambda *_: None)
        yield


def copy_item(item: pytest.Item) -> pytest.Item:
    """A copy that can be marked and renamed apart from the original."""
    clone = copy.copy(item)
    clone.stash = pytest.Stash()
    clone.own_markers = list(item.own_markers)
    clone.user_properties = []
    clone.keywords = type(item.keywords)(clone)  # type: ignore[call-arg]
    clone.keywords.update(item.keywords._markers)  # type: ignore[attr-defined]
    return clone


def set_nodeid(item: Any, nodeid: str) -> None:
    if hasattr(item, "_id"):  # From pytest 9.2.
        item._id = item._id.parse(nodeid)
    else:
        item._nodeid = nodeid


def skip_reason(item: pytest.Item) -> str | None:
    """Why the item's marks skip it, if they do."""
    return skip.reason if (skip := skipping.evaluate_skip_marks(item)) else None


def evaluate_xfail(item: pytest.Item) -> skipping.Xfail | None:
    return skipping.evaluate_xfail_marks(item)


def xfail_in_force(item: pytest.Item) -> skipping.Xfail | None:
    """The xfail mark that pytest has found to hold, for a test that it has begun to set up."""
    return item.stash.get(skipping.xfailed_key, None)


def keyword_matcher(expression: str) -> Callable[[pytest.Item], bool]:
    """The filter that `-k` makes of the expression. Raises SyntaxError."""
    compiled = Expression.compile(expression)
    return lambda item: compiled.evaluate(KeywordMatcher.from_item(item))


def failure_representation(parts: Sequence[object], path: str, line: int, headline: str) -> Any:
    """Joins texts and pytest's own tracebacks. The headline is for the summary and for JUnit."""
    chain: list[Any] = []
    for part in parts:
        if isinstance(part, ExceptionChainRepr):
            chain += part.chain
        else:
            chain.append((ReprTracebackNative([f"{part}\n"]), None, None))
    location = ReprFileLocation(path, line, headline)
    return ExceptionChainRepr([*chain[:-1], (chain[-1][0], location, None)])


def add_junit_error(config: pytest.Config, name: str, message: str) -> None:
    if junit := config.stash.get(junitxml.xml_key, None):
        junit.pytest_collectreport(pytest.CollectReport(name, "failed", message, []))


def junit_option(args: Sequence[str]) -> str | None:
    """The value of --junitxml, also from addopts. No plugin and no conftest is imported."""
    config = get_config()
    vars(config)["_checkversion"] = sys.exit  # The first step after addopts has been parsed.
    with contextlib.suppress(SystemExit, Exception):  # The settings may be malformed.
        config.known_args_namespace = config._parser.parse_known_args(args)
        config.parse(list(args))
    return getattr(getattr(config, "known_args_namespace", None), "xmlpath", None)


def conftest_error(error: Exception) -> BaseException:
    """What a conftest raised, without the error in which pytest wraps it."""
    return error.cause if isinstance(error, ConftestImportFailure) else error


def post_mortem(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    debugging.post_mortem(debugging._postmortem_exc_or_tb(excinfo))


def take_early_shortcuts() -> None:
    """Spares a rank the ids of all tests, and readline, which only the controller needs."""
    vars(capture)["_readline_workaround"] = lambda: None
    for name in ("LFPlugin", "NFPlugin"):
        vars(cacheprovider)[name] = lambda config: object()


def take_shortcuts(config: pytest.Config) -> None:
    """Spares a rank two of pytest's costs."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    original = pytest_logging.catching_logs
    if plugin and "attached_loggers" in original.__slots__:  # Not in pytest 9.0.
        lasting = (plugin.caplog_handler, plugin.report_handler)

        def catching_logs(handler: logging.Handler, level: int | None = None) -> object:
            return (LastingLogCapture if handler in lasting else original)(handler, level)

        vars(pytest_logging)["catching_logs"] = catching_logs
    # This only warns, which the controller has done, and is most of a session's start-up.
    manager: Any = fixtures.FixtureManager
    manager._check_for_wrapped_fixture = lambda *_: None


def stop_rewriting(package: str) -> None:
    """Has the rest of a plugin's package loaded from Python's own bytecode.

    pytest rewrites it all, and does so in every process if it cannot write its cache there.
    """
    for hook in sys.meta_path:
        if isinstance(hook, AssertionRewritingHook):
            hook._must_rewrite.discard(package)


def lacks_rewritten_asserts(modules: Mapping[str, object]) -> bool:
    """Whether pytest would now rewrite one of these, which were loaded without that."""
    for hook in sys.meta_path:
        marked = hook._must_rewrite if isinstance(hook, AssertionRewritingHook) else ()
        for name in modules.keys() & marked:
            spec = getattr(modules[name], "__spec__", None)
            if spec is not None and str(spec.origin).endswith(".py") and spec.loader is not hook:
                return True
    return False


def wrap_file_import(config: pytest.Config, wrapper: Callable[..., ModuleType]) -> None:
    """Has pytest call `wrapper(import_path, path, **options)` for each test file and conftest."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in ("config", "python"):
        patch.setattr(f"_pytest.{name}.import_path", functools.partial(wrapper, import_path))


def add_to_junit(config: pytest.Config, reports: Iterable[pytest.TestReport]) -> None:
    """Shows the reports to the JUnit writer alone: `--lf` would take a skipped test for mended."""
    if junit := config.stash.get(junitxml.xml_key, None):
        for report in reports:
            junit.pytest_runtest_logreport(report)
