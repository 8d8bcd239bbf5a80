"""Measures the controller and every rank for `bazel coverage`, and writes one LCOV file."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import pytest

from disttest._config.bazel import BazelEnvironment
from disttest._platform import rank_coverage


class BazelCoverage:
    """The plugin that starts the measurement, and combines all of them at the end."""

    def __init__(self, bazel: BazelEnvironment, scratch: Path) -> None:
        self._bazel = bazel
        self._scratch = scratch
        self._names = _instrumented_files(bazel)
        options = {
            "data_file": str(scratch / "coverage"),
            "config_file": False,
            "branch": True,
            "include": [_as_pattern(path) for path in self._names] or [str(scratch / "nothing")],
        }
        try:
            self._measurement = rank_coverage.start(options)
        except ImportError:
            raise pytest.UsageError(
                "bazel coverage needs the package `coverage` among disttest's packages"
            ) from None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        import coverage

        assert self._bazel.coverage_dir is not None
        self._measurement.stop()
        self._measurement.save()
        combined = coverage.Coverage(str(self._scratch / "coverage"), config_file=False)
        combined.combine()
        if self._bazel.coverage_manifest is not None:
            # A file that nothing imported counts as not run, rather than not at all.
            combined.get_data().add_arcs({})
            combined.get_data().touch_files(list(filter(os.path.exists, self._names)))
        draft = self._scratch / "lcov"
        with contextlib.suppress(coverage.exceptions.NoDataError):
            combined.lcov_report(outfile=str(draft), ignore_errors=True)
            lines = map(self._named_for_bazel, draft.read_text("utf-8").splitlines())
            (self._bazel.coverage_dir / "disttest.dat").write_text("".join(lines), "utf-8")

    def _named_for_bazel(self, line: str) -> str:
        if line.startswith("SF:"):
            path = line.removeprefix("SF:")
            line = f"SF:{self._names.get(os.path.realpath(path), path)}"
        return line + "\n"


def _instrumented_files(bazel: BazelEnvironment) -> dict[str, str]:
    """From each real path, which is what coverage.py records, to Bazel's name for the file."""
    if bazel.coverage_manifest is None:
        names = [str(path) for path in Path().rglob("*.py")]
    else:
        names = bazel.coverage_manifest.read_text("utf-8").splitlines()
    return {os.path.realpath(_in_runfiles(name)): name for name in names if name.endswith(".py")}


def _in_runfiles(name: str) -> str:
    """Generated files lie beside the sources there, and other modules beside the main one."""
    return re.sub(r"^external/", "../", re.sub(r"^bazel-out/[^/]+/bin/", "", name))


def _as_pattern(path: str) -> str:
    """coverage.py has no way to escape these."""
    return "".join("?" if character in "[]*?" else character for character in path)
