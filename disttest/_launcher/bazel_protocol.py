"""Bazel's test filter and shards, and what to tell it of the tests that did not run."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator, Iterator

import pytest

from disttest._config.bazel import BazelEnvironment
from disttest._controller.expansion import ORIGINAL
from disttest._gang.interrupts import INTERRUPTS
from disttest._platform import pytest_private


class BazelProtocol:
    """The plugin that picks this shard's tests. Outside Bazel it does nothing."""

    def __init__(self, bazel: BazelEnvironment) -> None:
        self._bazel = bazel
        self._suite_has_tests = False
        self._outcomes: set[str] = set()
        self._started: set[str] = set()
        self._have_a_result: set[str] = set()
        self._filter_warning: str | None = None

    def pytest_itemcollected(self) -> None:
        self._suite_has_tests = True

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        result = yield
        bazel = self._bazel
        chosen = _filtered(items, bazel.test_filter) if bazel.test_filter else items
        if items and not chosen and bazel.shard_index == 0:
            self._filter_warning = f"--test_filter={bazel.test_filter} matches no test"
            bazel.warn(self._filter_warning)
        if bazel.shard_count > 1:
            # By name, so that shards agree even if a plugin shuffles the tests.
            chosen = sorted(chosen, key=lambda item: item.nodeid)
            chosen = chosen[bazel.shard_index :: bazel.shard_count]
        if len(chosen) < len(items):
            kept = set(chosen)
            config.hook.pytest_deselected(items=[item for item in items if item not in kept])
            items[:] = [item for item in items if item in kept]
        return result

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._outcomes.add(report.outcome)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started.add(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._outcomes.add("xfailed" if hasattr(report, "wasxfail") else report.outcome)
            self._have_a_result.add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._filter_warning:
            terminalreporter.write_line(f"disttest: {self._filter_warning}", yellow=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        bazel = self._bazel
        interrupts = session.config.stash.get(INTERRUPTS, None)
        if bazel.xml_file is not None and interrupts is not None and interrupts.reason:
            reports = self._reports_of_the_unfinished(session, interrupts.reason)
            pytest_private.add_to_junit(session.config, reports)
        all_skipped = self._outcomes == {"skipped"}
        if all_skipped:
            bazel.warn("Every test was skipped")
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            is_a_share = self._suite_has_tests and (bazel.test_filter or bazel.shard_count > 1)
            if is_a_share or (all_skipped and bazel.target):
                session.exitstatus = pytest.ExitCode.OK

    def _reports_of_the_unfinished(
        self, session: pytest.Session, reason: str
    ) -> Iterator[pytest.TestReport]:
        """A test that is missing from the XML looks deleted to whatever keeps a test's history."""
        for item in session.items:
            if item.nodeid in self._have_a_result:
                continue
            report = functools.partial(pytest.TestReport, item.nodeid, item.location, {})
            if item.nodeid in self._started:
                yield report("failed", f"interrupted: {reason}", "call")
            else:
                skip = (str(item.path), (item.location[1] or 0) + 1, f"not run: {reason}")
                yield report("skipped", skip, "setup")
            yield report("passed", None, "teardown")


def _filtered(items: list[pytest.Item], text: str) -> list[pytest.Item]:
    """An exact name wins. Only if no test has it is the text read as a -k expression."""
    wanted = {text, *map(str.strip, text.split(","))}
    exact = [item for item in items if not wanted.isdisjoint(_names(item))]
    if exact or "::" in text:
        return exact
    matches = _keyword_expression(text)
    return [item for item in items if matches(item)]


def _names(item: pytest.Item) -> set[str]:
    """Every way to write the test or its class: with `::` or dots, whole or from any part on."""
    names = set()
    for nodeid in (item.nodeid, item.stash.get(ORIGINAL, item).nodeid):
        path, _, rest = nodeid.partition("::")
        plain, bracket, parameters = rest.partition("[")
        parts = plain.split("::")
        file = path.rpartition("/")[2]
        tails = [parts[:end] for end in range(1, len(parts) + 1)]
        tails.append([*parts[:-1], parts[-1] + bracket + parameters])
        for tail in tails:
            names |= {"::".join([start, *tail]) for start in (path, file)}
            names |= {".".join([file.removesuffix(".py"), *tail])}
            names |= {joint.join(tail[at:]) for joint in ("::", ".") for at in range(len(tail))}
        names |= {path, file}
    return names


def _keyword_expression(text: str) -> Callable[[pytest.Item], bool]:
    try:
        return pytest_private.keyword_matcher(text)
    except SyntaxError as error:
        if re.fullmatch(r"[\w.]+(\[.*\])?(,[\w.]+)*", text):
            return lambda _: False  # The name of a test in another target.
        raise pytest.UsageError(
            f"--test_filter={text!r} is no test's name, Class.method or node id, "
            f"and no -k expression either ({error.msg})"
        ) from None
