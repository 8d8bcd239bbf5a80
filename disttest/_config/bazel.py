"""The one reader of the variables that Bazel gives a test."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from disttest._frozen import frozen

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


@frozen
class BazelEnvironment:
    """Bazel's side of the test protocol. Outside Bazel every field has its default."""

    target: str | None = None
    test_args: tuple[str, ...] = ()
    """What the user added with --test_arg, or after the `--` of `bazel run`."""
    shard_count: int = 1
    shard_index: int = 0
    shard_status_file: Path | None = None
    test_filter: str | None = None
    fail_fast: bool = False
    xml_file: Path | None = None
    outputs_dir: Path | None = None
    tmp_dir: Path | None = None
    timeout: int | None = None
    premature_exit_file: Path | None = None
    infrastructure_failure_file: Path | None = None
    warnings_file: Path | None = None
    seed: int | None = None
    runfiles_dir: Path | None = None
    workspace_name: str | None = None
    workspace_dir: Path | None = None
    """The source tree; known under `bazel run` only."""
    coverage_dir: Path | None = None
    coverage_manifest: Path | None = None

    @classmethod
    def read(cls, variables: Mapping[str, str] = os.environ) -> BazelEnvironment:
        def text(name: str) -> str | None:
            return variables.get(name) or None

        def path(name: str) -> Path | None:
            value = text(name)
            return Path(value).absolute() if value else None

        def number(name: str) -> int | None:
            value = text(name)
            try:
                return int(value) if value else None
            except ValueError:
                raise ValueError(f"{name} must be a whole number, not {value!r}") from None

        seed = number("TEST_RANDOM_SEED")
        environment = cls(
            target=text("TEST_TARGET"),
            test_args=tuple(shlex.split(text(TEST_ARGS_VARIABLE) or "")),
            shard_count=number("TEST_TOTAL_SHARDS") or 1,
            shard_index=number("TEST_SHARD_INDEX") or 0,
            shard_status_file=path("TEST_SHARD_STATUS_FILE"),
            test_filter=text("TESTBRIDGE_TEST_ONLY"),
            fail_fast=text("TESTBRIDGE_TEST_RUNNER_FAIL_FAST") == "1",
            xml_file=path("XML_OUTPUT_FILE"),
            outputs_dir=path("TEST_UNDECLARED_OUTPUTS_DIR"),
            tmp_dir=path("TEST_TMPDIR"),
            timeout=number("TEST_TIMEOUT"),
            premature_exit_file=path("TEST_PREMATURE_EXIT_FILE"),
            infrastructure_failure_file=path("TEST_INFRASTRUCTURE_FAILURE_FILE"),
            warnings_file=path("TEST_WARNINGS_OUTPUT_FILE"),
            seed=number("TEST_RUN_NUMBER") if seed is None else seed,
            runfiles_dir=path("RUNFILES_DIR") or path("TEST_SRCDIR"),
            workspace_name=text("TEST_WORKSPACE"),
            workspace_dir=path("BUILD_WORKSPACE_DIRECTORY"),
            coverage_dir=path("COVERAGE_DIR"),
            coverage_manifest=path("COVERAGE_MANIFEST"),
        )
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
            self.infrastructure_failure_file.write_text(text, encoding="utf-8")
