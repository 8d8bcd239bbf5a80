"""Tells the exceptions that steer a test run from failures, without importing pytest."""

from __future__ import annotations

import sys
import unittest


def is_skip(exc: BaseException) -> bool:
    pytest = sys.modules.get("pytest")
    return isinstance(exc, unittest.SkipTest) or (
        pytest is not None and isinstance(exc, pytest.skip.Exception)
    )


def is_failure(exc: BaseException) -> bool:
    pytest = sys.modules.get("pytest")
    steering = () if pytest is None else (pytest.xfail.Exception, pytest.exit.Exception)
    return not is_skip(exc) and not isinstance(exc, (KeyboardInterrupt, SystemExit, *steering))
