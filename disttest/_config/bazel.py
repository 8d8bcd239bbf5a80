"""The one reader of the variables that Bazel gives a test."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

# Set by the main program of a dist_py_test, which alone can tell them from the target's own.
TEST_ARGS_VARIABLE = "DISTTEST_TEST_ARGS"

# Only the launcher may act on these: a test runner nested in a rank would act on them again.
LAUNCHER_ONLY_VARIABLES = (
    "TEST_TOTAL_SHARDS",
    "TEST_SHARD_INDEX",
    "TEST_SHARD_STATUS_FILE",
    "TESTBRIDGE_TEST_ONLY",
    "TESTBRIDGE_TEST_RUNNER_FAIL_FAST",
    "XML_OUTPUT_FILE",
    "TEST_PREMATURE_EXIT_FILE",
    "TEST_INFRASTRUCTURE_FAILURE_FILE",
    "TEST_WARNINGS_OUTPUT_FILE",
    "TEST_TIMEOUT",
    "TEST_TARGET",
    TEST_ARGS_VARIABLE,
)


class BazelEnvironment:
    """Bazel's side of the test protocol. Outside Bazel there is one shard, and nothing else."""

    def __init__(self) -> None:
        self.target = _text("TEST_TARGET")
        self.test_args = tuple(shlex.split(_text(TEST_ARGS_VARIABLE) or ""))
        """What the user added with --test_arg, or after the `--` of `bazel run`."""
        self.shard_count = _number("TEST_TOTAL_SHARDS") or 1
        self.shard_index = _number("TEST_SHARD_INDEX") or 0
        self.shard_status_file = _path("TEST_SHARD_STATUS_FILE")
        self.test_filter = _text("TESTBRIDGE_TEST_ONLY")
        self.fail_fast = _text("TESTBRIDGE_TEST_RUNNER_FAIL_FAST") == "1"
        self.xml_file = _path("XML_OUTPUT_FILE")
        self.outputs_dir = _path("TEST_UNDECLARED_OUTPUTS_DIR")
        self.tmp_dir = _path("TEST_TMPDIR")
        self.timeout = _number("TEST_TIMEOUT")
        self.premature_exit_file = _path("TEST_PREMATURE_EXIT_FILE")
        self.infrastructure_failure_file = _path("TEST_INFRASTRUCTURE_FAILURE_FILE")
        self.warnings_file = _path("TEST_WARNINGS_OUTPUT_FILE")
        seed = _number("TEST_RANDOM_SEED")
        self.seed = _number("TEST_RUN_NUMBER") if seed is None else seed
        self.runfiles_dir = _path("RUNFILES_DIR") or _path("TEST_SRCDIR")
        self.workspace_name = _text("TEST_WORKSPACE")
        self.workspace_dir = _path("BUILD_WORKSPACE_DIRECTORY")
        """The source tree; known under `bazel run` only."""
        self.coverage_dir = _path("COVERAGE_DIR")
        self.coverage_manifest = _path("COVERAGE_MANIFEST")

    @classmethod
    def read(cls) -> BazelEnvironment:
        """Raises ValueError for a bad variable."""
        environment = cls()
        if not 0 <= environment.shard_index < environment.shard_count:
            raise ValueError(
                f"TEST_SHARD_INDEX is {environment.shard_index}, but must be at least 0 and "
                f"below TEST_TOTAL_SHARDS ({environment.shard_count})"
            )
        return environment

    def warn(self, text: str) -> None:
        """Becomes the target's test.warnings, which build events name but the console lacks."""
        if self.warnings_file is not None:
            with self.warnings_file.open("a", encoding="utf-8", errors="replace") as file:
                print(text, file=file)

    def blame_infrastructure(self, component: str, description: str) -> None:
        if self.infrastructure_failure_file is not None:
            text = f"{component}\n{' '.join(description.split())}\n"
            with contextlib.suppress(OSError):  # The disk may be what has failed.
                self.infrastructure_failure_file.write_text(text, encoding="utf-8")


def _text(name: str) -> str | None:
    return os.environ.get(name) or None


def _path(name: str) -> Path | None:
    value = _text(name)
    return Path(value).absolute() if value else None


def _number(name: str) -> int | None:
    value = _text(name)
    try:
        return int(value) if value else None
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {value!r}") from None
