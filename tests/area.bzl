"""Turns a folder of the project's own tests into targets."""

load("@rules_python//python:defs.bzl", "py_test")

_MAIN = "//tests:pytest_main.py"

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

def pytest_area(name = "files", data = [], deps = []):
    """Declares a py_test for each *_test.py in the package, with the other files as its data.

    Args:
      name: The filegroup of the other files.
      data: What else the tests read.
      deps: What else the tests import.
    """
    folder_files(name, exclude = ["*_test.py"])
    for source in native.glob(["*_test.py"], allow_empty = True):
        py_test(
            name = source.removesuffix(".py"),
            srcs = [source, _MAIN],
            main = _MAIN,
            args = ["$(rootpath {})".format(source)],
            data = [name, "//:top_files"] + data,
            deps = ["//tests:environment"] + deps,
            timeout = "long",
        )
