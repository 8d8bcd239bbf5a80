"""Runs one file of the project's own tests with plain pytest, under Bazel."""

import os
import sys

import pytest

from disttest._config.bazel import LAUNCHER_ONLY_VARIABLES, BazelEnvironment

if __name__ == "__main__":
    bazel = BazelEnvironment.read()
    # These address this process; a launcher that a test starts must not act on them.
    for variable in LAUNCHER_ONLY_VARIABLES:
        os.environ.pop(variable, None)

    options = ["-p", "no:cacheprovider", "-ra", "--durations=3"]
    if bazel.xml_file:
        options.append(f"--junitxml={bazel.xml_file}")
    if bazel.test_filter:
        options += ["-k", bazel.test_filter]
    if bazel.fail_fast:
        options.append("-x")
    code = pytest.main([*options, *sys.argv[1:]])
    sys.exit(0 if bazel.test_filter and code == pytest.ExitCode.NO_TESTS_COLLECTED else code)
