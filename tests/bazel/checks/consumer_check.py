"""examples/consumer, with disttest taken from a local git URL."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.bazel.checks.nested_bazel import ROOT, bazel_in
from tests.support.runs import read_junit


@pytest.fixture(scope="module")
def bazel(git_url, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("consumer")
    workspace = shutil.copytree(
        ROOT / "examples" / "consumer",
        scratch / "workspace",
        ignore=shutil.ignore_patterns("bazel-*"),
    )
    text = (workspace / "WORKSPACE").read_text()
    (workspace / "WORKSPACE").write_text(text.replace("file:///path/to/disttest", git_url))

    # A consumer downloads these rule sets; the check has no network.
    stand_ins = (ROOT / "third_party" / "offline").iterdir()
    flags = [f"--override_repository={path.name}={path}" for path in stand_ins]
    flags.append("--experimental_repository_disable_download")
    flags.append(f"--repo_env=PATH={Path(sys.executable).parent}:{os.environ['PATH']}")
    with bazel_in(workspace, scratch, flags) as bazel:
        yield bazel


@pytest.fixture(scope="module")
def whole_run(bazel):
    return bazel("test", "//...")


@pytest.mark.parametrize("size", [2, 3])
def test_the_macro_runs_its_code_with_its_conftest_and_data(bazel, whole_run, size):
    label = f"//training:metrics_test_gloo_w{size}"
    assert whole_run.statuses(label) == ["PASSED"], whole_run.output
    cases = read_junit(bazel.logs(label) / "test.xml")
    assert {name: case.outcome for name, case in cases.items()} == {
        f"test_mean_of_uneven_shares[gloo-w{size}]": "passed"
    }


def test_an_ordinary_py_test_imports_the_library(whole_run):
    assert whole_run.statuses("//training:restarts_test") == ["PASSED"], whole_run.output


def test_gpu_targets_are_skipped(whole_run):
    assert whole_run.code == 0, whole_run.output
    (line,) = [line for line in whole_run.output.splitlines() if "metrics_test_nccl_w2" in line]
    assert line.endswith("SKIPPED")


def test_nothing_of_disttest_s_own_build_reaches_it(bazel, whole_run):
    query = bazel("cquery", "deps(//training:metrics_test_gloo_w2)")
    assert (
        "@host_python//:runtime" in query.output and "//third_party:test_packages" in query.output
    )
    for word in ("locked_", "no_compiler", "third_party/offline", "bootstrap.sh"):
        assert word not in query.output


def test_the_library_needs_no_packages_and_the_macro_says_how_to_give_them(bazel, whole_run):
    unset = "--@disttest//third_party:packages=@disttest//third_party:each_package"
    assert bazel("build", unset, "//training:restarts_test").code == 0
    run = bazel("build", unset, "//training:metrics_test_gloo_w2")
    assert run.code != 0
    assert "build --@disttest//third_party:packages=//path/to:that_library" in run.output


def test_a_wrong_argument_fails_at_load_time(bazel, whole_run):
    (bazel.workspace / "wrong").mkdir()
    (bazel.workspace / "wrong" / "BUILD").write_text(
        'load("@disttest//tools:defs.bzl", "dist_py_test")\n'
        'dist_py_test(name = "wrong", srcs = ["a_test.py"], world_sizes = 2)\n'
    )
    run = bazel("build", "//wrong:all")
    assert run.code != 0
    assert 'dist_py_test("wrong"): world_sizes must be a list' in run.output
