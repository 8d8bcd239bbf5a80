"""Tells whose code a file is: the user's, a library's, torch's, Python's or the harness's."""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import os
import re
import sys
import sysconfig
import urllib.parse
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_RUNNER_PACKAGES = ("_pytest", "pluggy", "absl")
_PACKAGES_FOLDER = re.compile(r".*/(?:site|dist)-packages/")
_REPOSITORY = re.compile(r".*\.runfiles/(?:[^/]+/external/)?[^/]+/")

_test_files: set[str] = set()


class Owner(enum.Enum):
    """Whose code a file is."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    HARNESS = enum.auto()
    """Part of what runs a test, and so of no interest in a stack."""


def note_test_file(path: str | os.PathLike[str]) -> None:
    """Makes the package that holds a test the user's, even if it is installed."""
    if (name := os.fspath(path)) not in _test_files:
        _test_files.add(name)
        if _library_root(name) is not None:
            owner_of.cache_clear()


def is_user(path: str) -> bool:
    return owner_of(path) is Owner.USER


@functools.cache
def owner_of(path: str) -> Owner:
    if path.startswith(_PACKAGE):
        return Owner.USER if path.startswith(_PACKAGE + "conformance") else Owner.HARNESS
    if path.startswith(
        (*map(_folder_of, _RUNNER_PACKAGES), f"{_STANDARD_LIBRARY}unittest{os.sep}")
    ):
        return Owner.HARNESS
    if path.startswith(_folder_of("torch")):  # Its wheel has tests too.
        return Owner.USER if path.endswith("_test.py") else Owner.TORCH
    if path.startswith("<") or (
        path.startswith(_STANDARD_LIBRARY) and not _PACKAGES_FOLDER.match(path)
    ):
        return Owner.PYTHON
    root = _library_root(path)
    return Owner.USER if root is None or _is_under_test(root, path) else Owner.LIBRARY


def name_in_library(path: str) -> str:
    """Such as `accelerate/accelerator.py`."""
    torch = _folder_of("torch")
    if path.startswith(torch):
        return f"torch{os.sep}{path.removeprefix(torch)}"
    return path.removeprefix(_library_root(path) or "")


def _folder_of(package: str) -> str:
    path = getattr(sys.modules.get(package), "__file__", None)
    return os.path.dirname(path) + os.sep if path else "\0"


def _library_root(path: str) -> str | None:
    """The folder in which the file's package was installed, or None for a source tree."""
    if found := _PACKAGES_FOLDER.match(path):
        return found[0]
    if found := _REPOSITORY.match(path):
        # Bazel starts a test in the folder of the main repository.
        return None if found[0] == _main_repository() else found[0]
    for entry in sys.path:  # As left by `pip install --target`.
        root = os.path.join(os.path.abspath(entry), "")
        if path.startswith(root) and _top_level(root, path) in _recorded_names(root):
            return root
    return None


@functools.cache
def _main_repository() -> str | None:
    runfiles = os.environ.get("RUNFILES_DIR") or os.environ.get("TEST_SRCDIR")
    name = os.environ.get("TEST_WORKSPACE")
    return os.path.join(runfiles, name, "") if runfiles and name else None


def _top_level(root: str, path: str) -> str:
    return path.removeprefix(root).partition(os.sep)[0]


def _is_under_test(root: str, path: str) -> bool:
    """Whether an installed file belongs with the tests, or was built from their project."""
    name = _top_level(root, path)
    package = root if not _PACKAGES_FOLDER.match(root) and _REPOSITORY.match(root) else root + name
    return any(
        test == package or test.startswith(os.path.join(package, "")) for test in _test_files
    ) or any(
        name in names and any(test.startswith(project) for test in _test_files)
        for project, names in _built_locally(root)
    )


@functools.cache
def _recorded_names(root: str) -> frozenset[str]:
    return frozenset(name for info in Path(root).glob("*.dist-info") for name in _names_in(info))


@functools.cache
def _built_locally(root: str) -> list[tuple[str, set[str]]]:
    """For each package that was installed from a folder, as tox does: that, and what it gave."""
    found = []
    for origin in Path(root).glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            url = urllib.parse.urlparse(json.loads(origin.read_bytes())["url"])
            if url.scheme == "file":
                source = urllib.parse.unquote(url.path)
                project = re.sub(r"/(\.tox|\.nox|dist)/.*", "", source)
                found.append((os.path.join(project, ""), _names_in(origin.parent)))
    return found


def _names_in(info: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError):
        lines = (info / "RECORD").read_text("utf-8").splitlines()
        return {re.split("[/,]", line)[0] for line in lines}
    return set()
