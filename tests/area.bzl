"""Turns a folder of the project's own tests into targets."""

load("@rules_python//python:defs.bzl", "py_test")

_MAIN = "//tests:pytest_main.py"
_FILES_PER_SHARD = 6

# Fewer, or a shard that starts late runs alone at the end of CI.
_SLOW_FILES_PER_SHARD = 2

# These are in //tests:slow instead of //..., which must stay under six minutes on two cores.
SLOW_TESTS = [
    "//tests/adoption:daily_work_test",
    "//tests/adoption:plain_pytest_test",
    "//tests/adoption:torch_cases_test",
    "//tests/conformance:planted_faults_test",
    "//tests/conformance:sanitized_test",
    "//tests/diagnosis:hooks_test",
    "//tests/diagnosis:sanitize_test",
    "//tests/diagnosis:threads_test",
    "//tests/gpu:placement_test",
    "//tests/launch:command_test",
    "//tests/launch:own_ranks_test",
    "//tests/launcher:bad_input_test",
    "//tests/launcher:bazel_contract_test",
    "//tests/launcher:cleanup_test",
    "//tests/launcher:environment_test",
    "//tests/launcher:imports_test",
    "//tests/launcher:seeds_test",
    "//tests/launcher:start_up_signals_test",
    "//tests/launcher:watch_test",
    "//tests/nccl:sim_test",
    "//tests/nodes:joining_test",
    "//tests/one_rank:comparison_test",
    "//tests/resume:check_test",
    "//tests/training:checks_test",
]

def folder_files(name = "files", exclude = []):
    """Declares a filegroup of everything in the package, for tests to read."""
    native.filegroup(
        name = name,
        srcs = native.glob(
            ["**"],
            exclude = ["**/.*_cache/**", "**/__pycache__/**", "BUILD.bazel"] + exclude,
            allow_empty = True,
        ),
        visibility = ["//tests:__subpackages__"],
    )

def slow_targets():
    """The labels of the targets that run SLOW_TESTS."""
    return {label.partition(":")[0] + ":slow": None for label in SLOW_TESTS}.keys()

def pytest_area(name = "files", data = [], deps = [], data_by_test = {}, slow_files_per_shard = _SLOW_FILES_PER_SHARD):
    """Declares py_tests for the package's *_test.py files, with the other files as their data.

    The files run together, as `quick` or `slow`, since each target imports torch anew. Each file
    also has a target of its own name.

    Args:
      name: The filegroup of the other files.
      data: What else the tests read.
      deps: What else the tests import.
      data_by_test: What only some read, by target name. Unless they are slow these run alone, so
        that an edit there reruns only them.
      slow_files_per_shard: Fewer for an area whose slow files take minutes each.
    """
    folder_files(name, exclude = ["*_test.py"])

    def declare(target, tests, is_manual, per_shard = _FILES_PER_SHARD):
        sources = [test + ".py" for test in tests]
        extra = {label: None for test in tests for label in data_by_test.get(test, [])}
        py_test(
            name = target,
            srcs = sources + [_MAIN],
            main = _MAIN,
            args = ["$(rootpath {})".format(source) for source in sources],
            data = [name, "//:pyproject.toml"] + data + extra.keys(),
            deps = ["//tests:environment"] + deps,
            shard_count = (len(tests) - 1) // per_shard + 1 if len(tests) > per_shard else None,
            tags = ["manual"] if is_manual else [],
            timeout = "long",
            visibility = ["//tests:__pkg__"],
        )

    tests = [source.removesuffix(".py") for source in native.glob(["*_test.py"], allow_empty = True)]
    slow = [test for test in tests if "//{}:{}".format(native.package_name(), test) in SLOW_TESTS]
    quick = [test for test in tests if test not in slow and test not in data_by_test]
    for test in tests:
        declare(test, [test], is_manual = test in slow + quick)
    if quick:
        declare("quick", quick, is_manual = False)
    if slow:
        declare("slow", slow, is_manual = True, per_shard = slow_files_per_shard)
