"""Turns a folder of the project's own tests into targets."""

load("@rules_python//python:defs.bzl", "py_test")

_MAIN = "//tests:pytest_main.py"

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
    "//tests/launcher:bad_input_test",
    "//tests/launcher:bazel_contract_test",
    "//tests/launcher:imports_test",
    "//tests/launcher:seeds_test",
    "//tests/launcher:watch_test",
    "//tests/nodes:joining_test",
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

def pytest_area(name = "files", data = [], deps = [], data_by_test = {}):
    """Declares a py_test for each *_test.py in the package, with the other files as its data.

    Args:
      name: The filegroup of the other files.
      data: What else the tests read.
      deps: What else the tests import.
      data_by_test: What only some read, by target name, so that an edit there reruns only those.
    """
    folder_files(name, exclude = ["*_test.py"])
    for source in native.glob(["*_test.py"], allow_empty = True):
        test = source.removesuffix(".py")
        is_slow = "//{}:{}".format(native.package_name(), test) in SLOW_TESTS
        py_test(
            name = test,
            srcs = [source, _MAIN],
            main = _MAIN,
            args = ["$(rootpath {})".format(source)],
            data = [name, "//:pyproject.toml"] + data + data_by_test.get(test, []),
            deps = ["//tests:environment"] + deps,
            tags = ["manual"] if is_slow else [],
            timeout = "long",
            visibility = ["//tests:__pkg__"],
        )
