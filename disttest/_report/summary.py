"""Says at the end of a run what a plain count of passes would hide."""

from __future__ import annotations

import collections
from time import monotonic

import pytest

RETRIES_PROPERTY = "disttest_retries"
SHARED_GPU_PROPERTY = "disttest_shared_gpu"
ALLOWED_PROPERTY = "disttest_allowed"
SAME_AS_ONE_RANK_PROPERTY = "disttest_same_as_one_rank"
NOT_COMPARED_PROPERTY = "disttest_not_compared"
RESUMED_PROPERTY = "disttest_resumed"
NOT_RESUMED_PROPERTY = "disttest_not_resumed"
IMPORTS_ATTRIBUTE = "disttest_imports"
"""On a report: by package, its seconds so far, and why it is not shared if it is not."""

_NOTICEABLE_SECONDS = 2.0
_PACKAGES_NAMED = 3


class Summary:
    """The plugin for those last lines. It reads only reports, and so works under xdist."""

    def __init__(self, minds_imports: bool) -> None:
        self._minds_imports = minds_imports
        self._noted: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        """By property, each test that has it, and its value there."""
        self._imports: dict[str, tuple[float, str]] = {}
        self._start = monotonic()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for package, (seconds, reason) in getattr(report, IMPORTS_ATTRIBUTE, {}).items():
            self._imports[package] = max(self._imports.get(package, (0.0, "")), (seconds, reason))
        for name, value in report.user_properties if report.when == "teardown" else ():
            if str(name).startswith("disttest_"):
                self._noted[name].append((report.nodeid, str(value)))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for nodeid, text in self._noted[RETRIES_PROPERTY]:
            terminalreporter.write_line(f"RETRIED {nodeid} {text}", yellow=True)
        for note, count in self._counts(SHARED_GPU_PROPERTY).items():
            terminalreporter.write_line(
                f"disttest: {note} in {count} of the tests. That checks results, not links or speed"
            )
        allowed = collections.Counter(
            text.partition(":")[0].removeprefix("allowed ")
            for _, text in self._noted[ALLOWED_PROPERTY]
        )
        if counts := ", ".join(f"{count} {kind}" for kind, count in allowed.items()):
            terminalreporter.write_line(f"disttest: allowed findings: {counts}", yellow=True)
        if count := len(self._noted[SAME_AS_ONE_RANK_PROPERTY]):
            terminalreporter.write_line(f"disttest: the same as one rank: {count} of the tests")
        for reason, count in self._counts(NOT_COMPARED_PROPERTY).items():
            line = f"disttest: not compared with one rank: {count} of the tests, since {reason}"
            terminalreporter.write_line(line, yellow=True)
        for nodeid, text in self._noted[RESUMED_PROPERTY]:
            terminalreporter.write_line(f"disttest: {nodeid} was {text}")
        for reason, count in self._counts(NOT_RESUMED_PROPERTY).items():
            line = f"disttest: not resumed: {count} of the tests, since {reason}"
            terminalreporter.write_line(line, yellow=True)
        for line in self._slow_imports() if self._minds_imports else ():
            terminalreporter.write_line(f"disttest: {line}")

    def _counts(self, name: str) -> collections.Counter[str]:
        return collections.Counter(text for _, text in self._noted[name])

    def _slow_imports(self) -> list[str]:
        total = sum(seconds for seconds, _ in self._imports.values())
        if total < max(_NOTICEABLE_SECONDS, (monotonic() - self._start) / 2):
            return []
        ranked = sorted(self._imports.items(), key=lambda each: each[1], reverse=True)
        slow = [ranked[0], *(each for each in ranked[1:_PACKAGES_NAMED] if each[1][0] > total / 10)]
        times = ", ".join(f"{name} {seconds:.1f} s" for name, (seconds, _) in slow)
        return [
            f"imports took {total:.1f} s, most of this run: {times}",
            *(
                f"each new rank imports {name} again, since it {why}"
                for name, (_, why) in slow
                if why
            ),
        ]
