"""Tells the controller of a failure or a skip at once, before anything is torn down."""

from __future__ import annotations

import inspect
import traceback
import unittest
import warnings
from collections.abc import Callable, Generator
from typing import Any

import pytest

from disttest._config import process_context
from disttest._platform import frames, pytest_private
from disttest._platform.ownership import Owner, is_user, owner_of
from disttest._protocol import commands, events
from disttest._protocol.events import Origin
from disttest._rank import exceptions, serialization
from disttest._rank.cancellation import Cancelled
from disttest._rank.debugger import Debugger
from disttest._rank.link import Link
from disttest._trace.calls import Site
from disttest._trace.journal import Journal

SKIPS = (pytest.skip.Exception, unittest.SkipTest)
_LONGEST_MESSAGE = 16 * 2**20


class Outcomes:
    """The plugin that gathers what belongs in the Finished of the running step."""

    def __init__(
        self,
        config: pytest.Config,
        link: Link,
        journal: Journal,
        debugger: Debugger,
        on_failure: Callable[[], object],
    ) -> None:
        self._config = config
        self._link = link
        self._journal = journal
        self._debugger = debugger
        self._on_failure = on_failure
        self._item: pytest.Item | None = None
        self._excinfo: pytest.ExceptionInfo[BaseException] | None = None
        self._announced: list[BaseException] = []
        self._is_ending = False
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
        self.retries.append(
            f"{type(error).__name__}: {exceptions.text_of(error)}".partition("\n")[0]
        )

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
        if isinstance(error, Cancelled) or any(error is earlier for earlier in self._announced):
            return
        self._announced.append(error)
        self._announce(error, when, report, subtest)
        if subtest is None and not self.may_proceed:
            self._link.expect(commands.Proceed)
            self.may_proceed = True

    def raised_at_the_end(self, error: BaseException) -> None:
        """For a thread or an exit handler, which has nothing left to tear down."""
        self._item, self._is_ending = None, True
        self._announce(error, "teardown")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo is not None and not call.excinfo.errisinstance((*SKIPS, Cancelled)):
            self._before_rendering(call.excinfo)
        report = yield
        self._excinfo = call.excinfo
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        excinfo, self._excinfo = self._excinfo, None
        if excinfo is not None and excinfo.errisinstance(Cancelled):
            return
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
        self.reports.append(serialization.serialize(self._config, report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        seen = warning_message
        self.warnings.append(
            events.RecordedWarning(
                seen.category.__name__, str(seen.message), seen.filename, seen.lineno
            )
        )

    def _announce(
        self,
        error: BaseException,
        when: str,
        report: pytest.TestReport | pytest.CollectReport | None = None,
        subtest: str | None = None,
    ) -> None:
        excinfo = pytest.ExceptionInfo.from_exception(error)
        if report is None:
            self._before_rendering(excinfo)
            report = self._render(excinfo)
        origin, xfail_reason = exceptions.origin_of(error), self._xfail_reason(error)
        ends_run = isinstance(error, pytest.exit.Exception)
        is_news = not (origin is Origin.LOST_PEER or ends_run or xfail_reason is not None)
        if self._config.getoption("usepdb", False) and is_news and not self._is_ending:
            try:
                self._debugger.post_mortem(excinfo, report.longrepr)
            except pytest.exit.Exception:
                ends_run = True
        policies, message = process_context.current.gang_retries, exceptions.text_of(error)
        self._link.send(
            events.Raised(
                when,
                type(error).__name__,
                message[:_LONGEST_MESSAGE],
                frames.site_of_exception(error),
                self._journal.length,
                report=serialization.serialize(self._config, report),
                error=exceptions.typed(error),
                origin=origin,
                xfail_reason=xfail_reason,
                retry_policies=tuple(i for i, each in enumerate(policies) if each.accepts(error)),
                subtest=subtest,
                ends_run=ends_run,
                is_cut=serialization.is_huge(message),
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
        self._on_failure()
        for frame, _ in traceback.walk_tb(excinfo.tb):
            # Or `inspect` would search all of torch's modules for each file, which takes longest.
            if name := frame.f_globals.get("__name__"):
                inspect.modulesbyfile.setdefault(frame.f_code.co_filename, name)
        if exceptions.origin_of(excinfo.value) is Origin.LOST_PEER:
            # Rendering torch's long source files would hold up the report of the real cause.
            own = excinfo.traceback.filter(lambda entry: is_user(str(entry.path)))
            excinfo.traceback = own or excinfo.traceback

    def _render(self, excinfo: pytest.ExceptionInfo[BaseException]) -> pytest.TestReport:
        style = self._config.getoption("tbstyle", "auto")
        longrepr: Any
        if self._item is not None:
            longrepr = self._item.repr_failure(excinfo)
        else:
            shown = excinfo.traceback.filter(_is_worth_showing)
            excinfo.traceback = shown or excinfo.traceback
            longrepr = excinfo.getrepr(style="short" if style == "auto" else style)
        return pytest.TestReport("", ("", None, ""), {}, "failed", longrepr, "call")

    def _xfail(self) -> Any:
        if self._item is None or self._config.getoption("runxfail", False):
            return None
        return pytest_private.xfail_in_force(self._item)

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


def _is_worth_showing(entry: Any) -> bool:
    is_importing = entry.frame.f_globals.get("__package__") == "importlib"
    return not is_importing and owner_of(str(entry.path)) is not Owner.HARNESS
