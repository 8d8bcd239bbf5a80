"""Runs files of the project's own tests with plain pytest, under Bazel."""

import os
import sys

if __name__ == "__main__":
    # Not at the top, which each process that a test spawns runs again.
    import pytest

    from disttest._config.bazel import LAUNCHER_ONLY_VARIABLES, BazelEnvironment

    bazel = BazelEnvironment.read()
    # These address this process; a launcher that a test starts must not act on them.
    for variable in LAUNCHER_ONLY_VARIABLES:
        os.environ.pop(variable, None)

    files = [each for each in sys.argv[1:] if each.endswith("_test.py")]
    options = ["-p", "no:cacheprovider", "-ra", "--durations=3"]
    # As a plugin's package, all of hypothesis would be rewritten in each sandbox.
    options += [
        "--disable-plugin-autoload",
        "-p",
        "disttest",
        "-p",
        "tests.support.few_collections",
    ]
    options += [each for each in sys.argv[1:] if each not in files]
    if bazel.shard_status_file:
        bazel.shard_status_file.touch()
    if bazel.xml_file:
        options.append(f"--junitxml={bazel.xml_file}")
    if bazel.test_filter:
        options += ["-k", bazel.test_filter]
    if bazel.fail_fast:
        options.append("-x")
    code = pytest.main([*options, *files[bazel.shard_index :: bazel.shard_count]])
    sys.exit(0 if bazel.test_filter and code == pytest.ExitCode.NO_TESTS_COLLECTED else code)
