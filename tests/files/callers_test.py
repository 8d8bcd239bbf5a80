"""A wait and an assertion are told from other looks at a path, whatever Python's bytecode."""

import contextlib
import sys
import time

from disttest._observer.files.callers import Caller

seen = []


def exists():
    caller = Caller(frame := sys._getframe(1), frame, is_lock=False)
    seen.append("asserts" if caller.asserts else "polls" if caller.polls(False) else "looks")
    return True


def kinds(function):
    seen.clear()
    function()
    return seen


def test_waits():
    def busy():
        while not exists():
            pass

    def with_a_limit():
        for _ in range(9):
            if exists():
                break
            time.sleep(1)

    def by_trying():
        for _ in range(9):
            try:
                return exists()
            except OSError:
                time.sleep(1)
        return None

    def for_several():
        while not all(exists() for _ in range(1)):
            time.sleep(1)

    for function in (busy, with_a_limit, by_trying, for_several):
        assert kinds(function) == ["polls"], function


def test_other_looks():
    def after_a_handler():
        with contextlib.suppress(OSError):
            time.sleep(0)
        try:
            time.sleep(0)
        except OSError:
            time.sleep(0)
        exists()
        time.sleep(0)
        exists()

    def in_and_after_loops():
        for _ in range(1):
            exists()
        while not seen:
            time.sleep(1)
        exists()

    for function in (after_a_handler, in_and_after_loops):
        assert kinds(function) == ["looks", "looks"], function


def test_assertions():
    class Case:
        assertTrue = bool

    def function():
        assert exists()
        Case().assertTrue(exists())

    assert kinds(function) == ["asserts", "asserts"]
