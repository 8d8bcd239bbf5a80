"""Says in the last lines of a run what its dry runs have checked, and what not."""

from __future__ import annotations

import pytest

from disttest._platform import pytest_private

PLUGIN = "disttest-dry-run"
CHECKED_PROPERTY = "disttest_dry_run"
CHECKED = "only the schedule of the calls was checked, and no value"
UNDECIDED_PROPERTY = "disttest_undecided"
_NOTHING_JUDGED = (
    "NotChecked: dry_run could judge no test, so this run checked nothing. Run these tests on "
    "gloo, or pass --allow NotChecked"
)


class ResultLines:
    """The plugin that keeps a dry run's pass from looking like any other. It reads only reports."""

    def __init__(self, may_judge_nothing: bool) -> None:
        self._may_judge_nothing = may_judge_nothing
        self._has_judged = False
        self._passes = 0
        self._undecided: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        if not _is_dry_pass(report):
            return None
        return "passed (schedule only)", ".", ("PASSED (schedule only)", {"green": True})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passes += _is_dry_pass(report)
        has_verdict = report.when == "call" and (report.passed or hasattr(report, "wasxfail"))
        self._has_judged |= has_verdict or report.failed
        for name, value in report.user_properties if report.when == "teardown" else ():
            if name == UNDECIDED_PROPERTY:
                self._undecided.append(f"NOT JUDGED {report.nodeid} - {value}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._has_checked_nothing and not hasattr(session.config, "workerinput"):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            pytest_private.add_junit_error(session.config, "dry_run", _NOTHING_JUDGED)

    @property
    def _has_checked_nothing(self) -> bool:
        return bool(self._undecided) and not (self._has_judged or self._may_judge_nothing)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        # With that option pytest itself lists the skips, each with its reason.
        for line in () if terminalreporter.hasopt("s") else self._undecided:
            terminalreporter.write_line(line, yellow=True)
        if count := len(self._undecided):
            line = f"disttest: dry_run could not judge {count} of the tests"
            terminalreporter.write_line(line, yellow=True)
        if self._has_checked_nothing:
            terminalreporter.write_line(f"disttest: {_NOTHING_JUDGED}", red=True)
        if self._passes:
            terminalreporter.write_line(f"disttest: in {self._passes} of the tests {CHECKED}")


def _is_dry_pass(report: pytest.TestReport) -> bool:
    is_pass = report.when == "call" and report.passed and not hasattr(report, "wasxfail")
    names = (name for name, _ in getattr(report, "user_properties", ()))
    return is_pass and CHECKED_PROPERTY in names
