"""Every use of a private pytest API. Where one is missing, speed or detail is lost, not the run."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import pdb
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from disttest._platform.lasting_log_capture import LastingLogCapture

_MANY_PARAMETERS = 256


def _private(owner: object, name: str) -> Any:
    """The one way to a private name, of an object or of a module of `_pytest`. None if missing."""
    if isinstance(owner, str):
        owner = sys.modules.get(f"_pytest.{owner}")
    return getattr(owner, name, None)


def run_phases(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    """Runs a test's set-up, call and teardown. False leaves that to pytest's own hook."""
    run = _private("runner", "runtestprotocol")
    if run is not None:
        run(item, nextitem=nextitem)
    return run is not None


def tear_down(last: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Finishes the fixtures that `last` left set up in this process and `nextitem` cannot use."""
    if finish := _private(_private(last.session, "_setupstate"), "teardown_exact"):
        finish(nextitem)
    elif runner := last.config.pluginmanager.get_plugin("runner"):
        runner.pytest_runtest_teardown(last, nextitem)


def fixture_definitions(item: pytest.Item) -> Mapping[str, Sequence[Any]] | None:
    """By name, with the overriding definition last. None if pytest does not tell."""
    found = _private(_private(item, "_fixtureinfo"), "name2fixturedefs")
    return found if isinstance(found, Mapping) else None


@contextlib.contextmanager
def only_parameters(metafunc: pytest.Metafunc, ids: Collection[str]) -> Iterator[None]:
    """Around `pytest_generate_tests`, spares pytest most work on the other sets of parameters."""
    resolve, wanted = _private(metafunc, "_resolve_parameter_set_ids"), "\n".join(ids)

    def resolve_wanted(names: object, given: object, sets: Any, *args: Any, **kwargs: Any) -> Any:
        # All are named first, since a name may depend on the index or on the other values.
        with _without_unused_id_hook(metafunc.config):
            found = resolve(names, given, sets, *args, **kwargs)
        if given is not None or not isinstance(sets, list) or len(sets) < _MANY_PARAMETERS:
            return found
        kept = [at for at, name in enumerate(found) if not isinstance(name, str) or name in wanted]
        sets[:] = [sets[at] for at in kept]
        return [found[at] for at in kept]

    if resolve is not None:
        vars(metafunc)["_resolve_parameter_set_ids"] = resolve_wanted
    yield
    if calls := _private(metafunc, "_calls"):
        calls[:] = [call for call in calls if call.id in ids] or calls


@contextlib.contextmanager
def _without_unused_id_hook(config: pytest.Config) -> Iterator[None]:
    maker = _private("python", "IdMaker")
    with pytest.MonkeyPatch.context() as patch:
        has_hook = config.hook.pytest_make_parametrize_id.get_hookimpls()
        if _private(maker, "_idval_from_hook") and not has_hook:
            patch.setattr(maker, "_idval_from_hook", lambda *_: None)
        yield


def copy_item(item: pytest.Item) -> pytest.Item:
    """A copy that can be marked and renamed apart from the original."""
    clone = copy.copy(item)
    clone.stash = pytest.Stash()
    clone.own_markers = list(item.own_markers)
    clone.user_properties = []
    own_keywords = _private(item.keywords, "_markers")
    clone.keywords = type(item.keywords)(clone)  # type: ignore[call-arg]
    clone.keywords.update(item.keywords if own_keywords is None else own_keywords)
    return clone


def set_nodeid(item: pytest.Item, nodeid: str) -> None:
    if parse := _private(_private(item, "_id"), "parse"):  # From pytest 9.2.
        setattr(item, "_id", parse(nodeid))  # noqa: B010
    elif _private(item, "_nodeid"):
        setattr(item, "_nodeid", nodeid)  # noqa: B010
    else:
        item.__class__ = type(type(item).__name__, (type(item),), {"nodeid": nodeid})


class Xfail(NamedTuple):
    """An xfail mark whose condition holds."""

    reason: str
    run: bool
    strict: bool
    raises: Any


def skip_reason(item: pytest.Item) -> str | None:
    """Why the item's marks skip it, if they do."""
    if evaluate := _private("skipping", "evaluate_skip_marks"):
        return str(skip.reason) if (skip := evaluate(item)) else None
    if mark := _mark_that_holds(item, "skipif"):
        return str(mark.kwargs.get("reason", ""))
    if mark := item.get_closest_marker("skip"):
        return str(next(iter((*mark.args, *mark.kwargs.values())), "unconditional skip"))
    return None


def evaluate_xfail(item: pytest.Item) -> Xfail | None:
    if evaluate := _private("skipping", "evaluate_xfail_marks"):
        return _as_xfail(evaluate(item))
    if (mark := _mark_that_holds(item, "xfail")) is None:
        return None
    given = mark.kwargs.get
    return Xfail(given("reason", ""), given("run", True), given("strict", False), given("raises"))


def xfail_in_force(item: pytest.Item) -> Xfail | None:
    """What pytest made of the marks of a test that it has begun to set up."""
    key = _private("skipping", "xfailed_key")
    return evaluate_xfail(item) if key is None else _as_xfail(item.stash.get(key, None))


def _as_xfail(found: Any) -> Xfail | None:
    return Xfail(found.reason, found.run, found.strict, found.raises) if found else None


def _mark_that_holds(item: pytest.Item, name: str) -> pytest.Mark | None:
    """Only pytest can evaluate a condition that is a string, so that counts as false."""
    for mark in item.iter_markers(name):
        conditions = mark.args or [mark.kwargs.get("condition", True)]
        if any(condition and not isinstance(condition, str) for condition in conditions):
            return mark
    return None


def keyword_matcher(expression: str) -> Callable[[pytest.Item], bool]:
    """As for `-k`. Raises SyntaxError."""
    compiler, matcher = _private("mark", "Expression"), _private("mark", "KeywordMatcher")
    if compiler is None or matcher is None:
        # A pattern that matched nothing would pass in silence, so anything more is refused.
        if len(expression.split()) > 1:
            raise SyntaxError("with this pytest, only one word can be matched")
        return lambda item: expression.lower() in item.nodeid.lower()
    compiled = compiler.compile(expression)
    return lambda item: bool(compiled.evaluate(matcher.from_item(item)))


def failure_representation(parts: Sequence[object], path: str, line: int, headline: str) -> Any:
    """Joins texts and pytest's own tracebacks. The headline is for the summary and for JUnit."""
    names = ("ExceptionChainRepr", "ReprFileLocation", "ReprTracebackNative")
    chained, location, verbatim = (_private("_code.code", name) for name in names)
    if None in (chained, location, verbatim):
        return "\n".join(map(str, parts))
    chain: list[Any] = []
    for part in parts:
        is_traceback = isinstance(part, chained)
        chain += (
            _private(part, "chain") if is_traceback else [(verbatim([f"{part}\n"]), None, None)]
        )
    return chained([*chain[:-1], (chain[-1][0], location(path, line, headline), None)])


def add_junit_error(config: pytest.Config, name: str, message: str) -> None:
    key = _private("junitxml", "xml_key")
    if key is not None and (junit := config.stash.get(key, None)):
        junit.pytest_collectreport(pytest.CollectReport(name, "failed", message, []))


def post_mortem(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    start, subject = (
        _private("debugging", name) for name in ("post_mortem", "_postmortem_exc_or_tb")
    )
    if start and subject:
        start(subject(excinfo))
    else:
        pdb.post_mortem(excinfo.tb)


def skip_reading_cache() -> None:
    """Spares a rank reading the ids of all tests, for plugins that only the controller needs."""
    for name in ("LFPlugin", "NFPlugin"):
        if _private("cacheprovider", name) is not None:
            vars(sys.modules["_pytest.cacheprovider"])[name] = lambda config: object()


def take_shortcuts(config: pytest.Config) -> None:
    """Spares a rank two of pytest's costs."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    original = _private("logging", "catching_logs")
    lasting = [_private(plugin, name) for name in ("caplog_handler", "report_handler")]
    if "attached_loggers" in getattr(original, "__slots__", ()):

        def catching_logs(handler: logging.Handler, level: int | None = None) -> object:
            return (LastingLogCapture if handler in lasting else original)(handler, level)

        vars(sys.modules["_pytest.logging"])["catching_logs"] = catching_logs
    # This only warns, which the controller has done, and is most of a session's start-up.
    with contextlib.suppress(AttributeError):
        _private("fixtures", "FixtureManager")._check_for_wrapped_fixture = lambda *_: None


def lacks_rewritten_asserts(modules: Mapping[str, object]) -> bool:
    """Whether pytest would now rewrite one of these, which were loaded without that."""
    for hook in sys.meta_path:
        if (marked := _private(hook, "_must_rewrite")) is None:
            continue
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
        if original := _private(name, "import_path"):
            patch.setattr(f"_pytest.{name}.import_path", functools.partial(wrapper, original))


def add_to_junit(config: pytest.Config, reports: Iterable[pytest.TestReport]) -> None:
    """Shows the reports to the JUnit writer alone: `--lf` would take a skipped test for mended."""
    key = _private("junitxml", "xml_key")
    if key is not None and (junit := config.stash.get(key, None)):
        for report in reports:
            junit.pytest_runtest_logreport(report)
