"""Says at the end of a run what a plain count of passes would hide."""

from __future__ import annotations

import collections

import pytest

RETRIES_PROPERTY = "disttest_retries"
SHARED_GPU_PROPERTY = "disttest_shared_gpu"
CHECKS_OFF_PROPERTY = "disttest_checks_off"


class Summary:
    """The plugin for those last lines. It reads only reports, and so works under xdist."""

    def __init__(self) -> None:
        self._retried: list[str] = []
        self._sharing: collections.Counter[object] = collections.Counter()
        self._checks_off: collections.Counter[object] = collections.Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, value in report.user_properties if report.when == "teardown" else ():
            if name == RETRIES_PROPERTY:
                self._retried.append(f"RETRIED {report.nodeid} {value}")
            elif name == SHARED_GPU_PROPERTY:
                self._sharing[value] += 1
            elif name == CHECKS_OFF_PROPERTY:
                self._checks_off[value] += 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._retried:
            terminalreporter.write_line(line, yellow=True)
        for note, count in self._sharing.items():
            terminalreporter.write_line(
                f"disttest: {note} in {count} of the tests. That checks results, not links or speed"
            )
        for note, count in self._checks_off.items():
            line = f"disttest: checks were off in {count} of the tests: {note}"
            terminalreporter.write_line(line, yellow=True)
