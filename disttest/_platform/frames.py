"""Tells the user's code from torch's, pytest's and ours."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from disttest._protocol.calls import Site

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_START_FOLDER = os.getcwd() + os.sep
_RUNNER_PACKAGES = ("_pytest", "pluggy", "absl")


def _folder_of(package: str) -> str:
    path = getattr(sys.modules.get(package), "__file__", None)
    return os.path.dirname(path) + os.sep if path else "\0"


@functools.cache
def is_harness(path: str) -> bool:
    """Whether the file is part of what runs a test, and so of no interest in a stack."""
    if path.startswith(_PACKAGE):
        return not path.startswith(_PACKAGE + "conformance")
    runners = (*map(_folder_of, _RUNNER_PACKAGES), _STANDARD_LIBRARY + "unittest" + os.sep)
    return path.startswith(runners)


@functools.cache
def is_torch(path: str) -> bool:
    """The tests that ship in torch's wheel count as the user's."""
    inside = path.startswith(_folder_of("torch")) or f"{os.sep}torch{os.sep}distributed" in path
    return inside and not path.endswith("_test.py")


@functools.cache
def is_user(path: str) -> bool:
    standard = path.startswith(_STANDARD_LIBRARY) and "site-packages" not in path
    return not (standard or path.startswith("<") or is_torch(path) or is_harness(path))


def is_outermost(path: str) -> bool:
    """Further out in a rank's stack is only what started the run."""
    return path == os.path.join(_PACKAGE, "_zygote", "fork_point.py")


def site(path: str, line: int) -> Site:
    return Site(path.removeprefix(_START_FOLDER), line)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_site(places: Iterable[tuple[str, int]]) -> Site | None:
    """The first of the places, given innermost first, that is the user's."""
    for path, line in places:
        if is_user(path):
            return site(path, line)
        if is_outermost(path):
            break
    return None


def site_of(frame: FrameType | None) -> Site | None:
    return user_site((each.f_code.co_filename, each.f_lineno or 0) for each in outward(frame))


def site_of_exception(error: BaseException) -> Site | None:
    steps = traceback.walk_tb(error.__traceback__)
    return user_site(reversed([(frame.f_code.co_filename, line) for frame, line in steps]))
