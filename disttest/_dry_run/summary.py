"""Says in the last lines of a run what its dry runs have checked, and what not."""

from __future__ import annotations

import pytest

PLUGIN = "disttest-dry-run"
CHECKED_PROPERTY = "disttest_dry_run"
CHECKED = "only the schedule of the calls was checked, and no value"
UNDECIDED_PROPERTY = "disttest_undecided"


class ResultLines:
    """The plugin that keeps a dry run's pass from looking like any other. It reads only reports."""

    def __init__(self) -> None:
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
        for name, value in report.user_properties if report.when == "teardown" else ():
            if name == UNDECIDED_PROPERTY:
                self._undecided.append(f"NOT JUDGED {report.nodeid} - {value}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        # With that option pytest itself lists the skips, each with its reason.
        for line in () if terminalreporter.hasopt("s") else self._undecided:
            terminalreporter.write_line(line, yellow=True)
        if count := len(self._undecided):
            line = f"disttest: dry_run could not judge {count} of the tests"
            terminalreporter.write_line(line, yellow=True)
        if self._passes:
            terminalreporter.write_line(f"disttest: in {self._passes} of the tests {CHECKED}")


def _is_dry_pass(report: pytest.TestReport) -> bool:
    is_pass = report.when == "call" and report.passed and not hasattr(report, "wasxfail")
    names = (name for name, _ in getattr(report, "user_properties", ()))
    return is_pass and CHECKED_PROPERTY in names
