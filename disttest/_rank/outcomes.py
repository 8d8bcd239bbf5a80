"""Tells the controller of a failure or a skip at once, before anything is torn down."""

from __future__ import annotations

import pickle
import re
import traceback
import unittest
import warnings
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.skipping import xfailed_key

from disttest import errors
from disttest._config import process_context
from disttest._platform import frames
from disttest._protocol import commands, events
from disttest._protocol.calls import Site
from disttest._protocol.journal import Journal
from disttest._rank.debugger import Debugger
from disttest._rank.link import Link

SKIPS = (pytest.skip.Exception, unittest.SkipTest)
_LOST_PEER = re.compile(
    "Connection (closed|reset) by peer|Broken pipe|Socket (closed|unexpectedly closed)"
    "|remote process exited|ncclRemoteError|Failed to recv, got 0 bytes"
)
_LONGEST_MESSAGE = 20_000
_PYTESTS_OWN = frozenset({"location", "keywords", "sections"})


class Outcomes:
    """A pytest plugin that gathers what belongs in the Finished of the running step."""

    def __init__(
        self, config: pytest.Config, link: Link, journal: Journal, debugger: Debugger
    ) -> None:
        self._config = config
        self._link = link
        self._journal = journal
        self._debugger = debugger
        self._item: pytest.Item | None = None
        self._excinfo: pytest.ExceptionInfo[BaseException] | None = None
        self._announced: list[BaseException] = []
        self.may_proceed = False
        """Whether the controller has given this gang up."""
        self.reports: list[events.SerializedReport] = []
        self.warnings: list[events.RecordedWarning] = []
        self.retries: list[str] = []

    def begin(self, item: pytest.Item | None = None) -> None:
        self._item = item
        self._announced, self.reports, self.warnings, self.retries = [], [], [], []
        if hasattr(item, "addError"):
            # unittest runs tearDown before pytest hears of the failure.
            for name in ("addError", "addFailure"):
                setattr(item, name, self._announcing(getattr(type(item), name)))

    def note_retry(self, error: BaseException) -> None:
        self.retries.append(f"{type(error).__name__}: {_text_of(error)}".partition("\n")[0])

    def skipped(self, reason: str, site: Site | None = None) -> None:
        reason = reason.removeprefix("Skipped: ")
        self._link.send(events.Skipped(reason, site, self._journal.length))

    def raised(
        self,
        error: BaseException,
        when: str,
        report: pytest.TestReport | pytest.CollectReport | None = None,
        subtest: str | None = None,
    ) -> None:
        """Unless a subtest failed, waits until the controller has dealt with the peers."""
        if any(error is earlier for earlier in self._announced):
            return
        self._announced.append(error)
        excinfo = pytest.ExceptionInfo.from_exception(error)
        if report is None:
            self._before_rendering(excinfo)
            report = self._render(excinfo)
        lost_peer = _is_lost_peer(error)
        xfail_reason = self._xfail_reason(error)
        ends_run = isinstance(error, pytest.exit.Exception)
        is_news = not (lost_peer or ends_run or xfail_reason is not None)
        if self._config.getoption("usepdb", False) and is_news:
            try:
                self._debugger.post_mortem(excinfo, report.longrepr)
            except pytest.exit.Exception:
                ends_run = True
        policies = process_context.current.gang_retries if when == "call" else ()
        self._link.send(
            events.Raised(
                when,
                type(error).__name__,
                _text_of(error)[:_LONGEST_MESSAGE],
                frames.site_of_exception(error),
                self._journal.length,
                report=self._serialize(report),
                error=_typed(error),
                lost_peer=lost_peer,
                xfail_reason=xfail_reason,
                retry_policies=tuple(i for i, each in enumerate(policies) if each.accepts(error)),
                subtest=subtest,
                ends_run=ends_run,
            )
        )
        if subtest is None and not self.may_proceed:
            self._link.expect(commands.Proceed)
            self.may_proceed = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo is not None and not call.excinfo.errisinstance(SKIPS):
            self._before_rendering(call.excinfo)
        report = yield
        self._excinfo = call.excinfo
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        excinfo, self._excinfo = self._excinfo, None
        is_subtest = isinstance(report, pytest.SubtestReport)
        if report.when == "setup":
            self._announce_xfail()
        if report.skipped and not hasattr(report, "wasxfail"):
            if not is_subtest and isinstance(report.longrepr, tuple):
                path, line, reason = report.longrepr
                self.skipped(reason, frames.site(path, line))
        elif excinfo is not None and not report.passed and not _is_unexpected_success(excinfo):
            subtest = report.head_line.removeprefix(report.location[2]) if is_subtest else None  # type: ignore[union-attr]
            self.raised(excinfo.value, report.when, report, subtest and subtest.strip())
        self.reports.append(self._serialize(report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        seen = warning_message
        self.warnings.append(
            events.RecordedWarning(
                seen.category.__name__, str(seen.message), seen.filename, seen.lineno
            )
        )

    def _announcing(self, original: Any) -> Any:
        def add(case: unittest.TestCase, exc_info: Any) -> None:
            original(self._item, case, exc_info)
            if isinstance(exc_info[1], BaseException) and not isinstance(exc_info[1], SKIPS):
                self.raised(exc_info[1], "call")

        return add

    def _before_rendering(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._link.send(events.Failing())
        if _is_lost_peer(excinfo.value):
            # Rendering torch's long source files would hold up the report of the real cause.
            own = excinfo.traceback.filter(lambda entry: frames.is_user(str(entry.path)))
            excinfo.traceback = own or excinfo.traceback

    def _render(self, excinfo: pytest.ExceptionInfo[BaseException]) -> pytest.TestReport:
        style = self._config.getoption("tbstyle", "auto")
        longrepr: Any
        if self._item is not None:
            longrepr = self._item.repr_failure(excinfo)
        else:
            shown = excinfo.traceback.filter(lambda entry: not frames.is_harness(str(entry.path)))
            excinfo.traceback = shown or excinfo.traceback
            longrepr = excinfo.getrepr(style="short" if style == "auto" else style)
        return pytest.TestReport("", ("", None, ""), {}, "failed", longrepr, "call")

    def _serialize(self, report: pytest.TestReport | pytest.CollectReport) -> dict[str, Any]:
        data: dict[str, Any] = self._config.hook.pytest_report_to_serializable(
            config=self._config, report=report
        )
        # The controller may not be able to import the classes of what tests and plugins attach.
        return {
            name: value if name in _PYTESTS_OWN else _plain(value) for name, value in data.items()
        }

    def _xfail(self) -> Any:
        if self._item is None or self._config.getoption("runxfail", False):
            return None
        return self._item.stash.get(xfailed_key, None)

    def _announce_xfail(self) -> None:
        if xfail := self._xfail():
            kinds = xfail.raises if isinstance(xfail.raises, tuple) else (xfail.raises,)
            names = frozenset(getattr(kind, "__name__", "") for kind in kinds)
            self._link.send(events.ExpectsFailure(xfail.reason, names if xfail.raises else None))

    def _xfail_reason(self, error: BaseException) -> str | None:
        if isinstance(error, pytest.xfail.Exception):
            return error.msg or ""
        xfail = self._xfail()
        if not xfail or isinstance(error, pytest.exit.Exception | KeyboardInterrupt):
            return None
        if isinstance(xfail.raises, type | tuple):
            matches = isinstance(error, xfail.raises)
        else:
            matches = xfail.raises is None or xfail.raises.matches(error)
        return xfail.reason if matches else None


def _is_unexpected_success(excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
    """Like a strict XPASS, that is for the whole gang to decide."""
    return any(entry.name == "addUnexpectedSuccess" for entry in excinfo.traceback)


def _is_lost_peer(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):  # Of several fixtures' teardown.
        return all(map(_is_lost_peer, error.exceptions))
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(_text_of(error)))


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _passed_through_torch(error: BaseException) -> bool:
    steps = traceback.walk_tb(error.__traceback__)
    return any(frames.is_torch(frame.f_code.co_filename) for frame, _ in steps)


def _typed(error: BaseException) -> errors.DistributedError | None:
    typed = errors.DistributedError.from_exception(error)
    if typed is not error and isinstance(typed, errors.InternalError):
        return None
    if isinstance(error, OSError) and not _passed_through_torch(error):
        return None
    if not type(typed).__module__.startswith(errors.__name__):
        return None
    try:
        pickle.dumps(typed)
    except Exception:
        return None
    return typed


_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


def _plain(value: object) -> object:
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return str(value)
