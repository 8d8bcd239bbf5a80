"""examples/consumer, with disttest taken from a local git URL."""

import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.bazel.checks.nested_bazel import PATIENCE, ROOT, bazel_in, offline_flags, rerun_arguments
from tests.bazel.checks.terminal import Terminal
from tests.support.runs import read_junit

PACKAGES = "//third_party:test_packages"
MACRO = 'load("@disttest//tools:defs.bzl", "dist_py_test")\n'


@pytest.fixture(scope="module")
def bazel(git_url, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("consumer")
    workspace = shutil.copytree(
        ROOT / "examples" / "consumer",
        scratch / "workspace",
        ignore=shutil.ignore_patterns("bazel-*"),
    )
    text = (workspace / "WORKSPACE").read_text()
    text += 'local_repository(name = "other", path = "other")\n'
    (workspace / "WORKSPACE").write_text(text.replace("file:///path/to/disttest", git_url))
    (workspace / ".bazelignore").write_text("other\n")

    flags = offline_flags()
    flags.append(f"--repo_env=PATH={Path(sys.executable).parent}:{os.environ['PATH']}")
    with bazel_in(workspace, scratch, flags) as bazel:
        yield bazel


def write(bazel, files):
    for name, text in files.items():
        (bazel.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (bazel.workspace / name).write_text(text)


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


def test_every_package_of_disttest_loads(bazel, whole_run):
    run = bazel("query", "deps(@disttest//...)")
    assert run.code == 0 and "@disttest//tools:defs\n" in run.output, run.output


@pytest.fixture(scope="module")
def bare(bazel, whole_run):
    """Targets with no deps of their own, with the packages named in each way."""
    build = f"""
dist_py_test(name = "by_flag", srcs = ["a_test.py"])
dist_py_test(name = "by_attribute", srcs = ["a_test.py"], packages = ["{PACKAGES}"])
dist_py_test(
    name = "with_library",
    srcs = ["a_test.py"],
    packages = ["{PACKAGES}"],
    deps = ["@disttest//disttest:conformance"],
)
"""
    write(bazel, {"bare/BUILD": MACRO + build, "bare/a_test.py": "def test_a(world): pass"})


def test_query_sees_the_packages_that_the_attribute_names(bazel, bare):
    run = bazel("query", "kind(py_test, rdeps(//bare:all, @host_python//:packages))")
    found = [line for line in run.output.splitlines() if line.startswith("//")]
    assert found == ["//bare:by_attribute_gloo_w2", "//bare:with_library_gloo_w2"], run.output


def test_the_libraries_need_no_flag_and_the_macro_says_how_to_give_packages(bazel, bare):
    assert bazel("build", "//bare:with_library").code == 0
    for target in ("//bare:by_flag", "@disttest//tools:launcher"):
        run = bazel("build", target)
        assert run.code != 0 and 'packages = ["//path/to:that_library"]' in run.output
        assert "build --@disttest//third_party:packages=//path/to:that_library" in run.output


def test_the_flag_for_all_packages_takes_a_testonly_library(bazel, bare):
    run = bazel("test", f"--@disttest//third_party:packages={PACKAGES}", "//bare:by_flag")
    assert run.statuses("//bare:by_flag_gloo_w2") == ["PASSED"], run.output


def test_the_flags_for_each_package_reach_the_macro_and_the_library(bazel, bare):
    names = ("absl", "expecttest", "numpy", "psutil", "pytest", "torch")
    flags = [f"--@disttest//third_party:{name}=@host_python//:packages" for name in names]
    for target in ("//bare:by_flag_gloo_w2", "@disttest//disttest:testing"):
        run = bazel("cquery", *flags, f"somepath({target}, @host_python//:packages)")
        assert run.code == 0 and "\n@host_python//:packages (" in run.output, run.output


def test_gpu_targets_ask_bazel_for_their_devices(bazel, whole_run):
    target = "//training:metrics_test_nccl_w2"
    undeclared = bazel("test", "--@disttest//tools:gpu", target)
    assert "Resource gpu is not being tracked" in undeclared.output
    # The test starts, though it asks for more than is declared, and finds no CUDA in this torch.
    assert bazel("test", "--config=gpu", target).statuses(target) == ["FAILED"]


def test_tests_of_another_module_keep_their_file_and_class_and_can_be_rerun(bazel, whole_run):
    test = "class TestA:\n    def test_a(self, world, wrong): assert world.rank != wrong\n"
    target = (
        f'dist_py_test(name = "t", srcs = ["a_test.py", "b_test.py"], packages = ["@{PACKAGES}"])'
    )
    files = {
        "other/WORKSPACE": "",
        "other/pkg/BUILD": MACRO + target,
        "other/pkg/conftest.py": "import pytest\n@pytest.fixture\ndef wrong(): return 1\n",
        "other/pkg/a_test.py": test,
        "other/pkg/b_test.py": test,
    }
    write(bazel, files)

    def classes():
        xml = ElementTree.parse(bazel.logs("//external/other/pkg:t_gloo_w2") / "test.xml")
        failed = xml.iterfind(".//testcase[failure]")
        return [case.get("classname").removeprefix("external.other.pkg.") for case in failed]

    run = bazel("test", "@other//pkg:t")
    assert classes() == ["a_test.TestA", "b_test.TestA"], run.output
    again = bazel(*rerun_arguments(run))
    assert classes() == ["b_test.TestA"], again.output


@pytest.fixture(scope="module")
def clashing(bazel, whole_run):
    test = """
import sched, helper, clashing.{0}.sortedcontainers as wrapper
def test_a(): assert sched.scheduler and wrapper.SortedList and helper.WHERE == "{0}"
"""
    build = f"""
dist_py_test(
    name = "t",
    srcs = ["a/unit_test.py", "b/unit_test.py"],
    data = glob(["*/*.py"]),
    packages = ["{PACKAGES}"],
    tags = None,
)
"""
    write(bazel, {"clashing/BUILD": MACRO + build})
    for name in "ab":
        files = {
            "unit_test.py": test.format(name),
            "helper.py": f"WHERE = {name!r}",
            "sched.py": "",
            "sortedcontainers.py": "from sortedcontainers import SortedList",
        }
        write(bazel, {f"clashing/{name}/{file}": text for file, text in files.items()})
    return "//clashing:t_gloo_w2"


def test_a_test_s_folder_hides_nothing_and_file_names_may_repeat(bazel, clashing):
    run = bazel("test", clashing)
    cases = ElementTree.parse(bazel.logs(clashing) / "test.xml").iter("testcase")
    classes = [case.get("classname") for case in cases]
    assert classes == ["clashing.a.unit_test", "clashing.b.unit_test"], run.output
    assert run.code == 0, run.output


def test_an_import_mode_that_is_asked_for_is_pytest_s_own(bazel, clashing):
    run = bazel("test", clashing, "--test_arg=--import-mode=prepend")
    assert run.code != 0 and "cannot import name 'SortedList'" in run.output


def test_watch_under_bazel_run_sees_an_edit_and_ends_at_ctrl_c(bazel, whole_run):
    build = f"""
dist_py_test(name = "t", srcs = ["a_test.py"], data = ["model.py"], packages = ["{PACKAGES}"])
"""
    test = "from watched import model\ndef test_a(): assert model.VALUE == 2\n"
    files = {"BUILD": MACRO + build, "a_test.py": test, "model.py": "VALUE = 1"}
    write(bazel, {f"watched/{name}": text for name, text in files.items()})
    command = bazel.command("run", "//watched:t_gloo_w2", "--", "--watch")
    terminal, idle = Terminal(command, bazel.workspace), "Waiting for changes"
    try:
        terminal.read_until(idle)
        assert "1 failed" in terminal.seen and "--test_arg" not in terminal.seen, terminal.seen
        write(bazel, {"watched/model.py": "VALUE = 2"})
        terminal.read_until(idle)
        assert "1 passed" in terminal.seen, terminal.seen
        family = psutil.Process(terminal.pid).children(recursive=True)
        watchers = [each for each in family if "--watch" in each.cmdline()]
        os.write(terminal.descriptor, b"\x03")
        # The code is that of Bazel's script, which the signal reaches too.
        assert terminal.exit_code() != 0
        assert watchers and psutil.wait_procs(watchers, PATIENCE / 10)[1] == []
    finally:
        os.close(terminal.descriptor)


def test_a_wrong_argument_fails_at_load_time(bazel, whole_run):
    (bazel.workspace / "wrong").mkdir()
    (bazel.workspace / "wrong" / "BUILD").write_text(
        'load("@disttest//tools:defs.bzl", "dist_py_test")\n'
        'dist_py_test(name = "wrong", srcs = ["a_test.py"], world_sizes = 2)\n'
    )
    run = bazel("build", "//wrong:all")
    assert run.code != 0
    assert 'dist_py_test("wrong"): world_sizes must be a list' in run.output
