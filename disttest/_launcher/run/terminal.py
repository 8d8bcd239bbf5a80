"""The pytest plugin that both forms of `disttest run` have: its option, and its terminal.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Generator

import pytest

from disttest._config import program


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(program.OPTION, type=program.Program.parse, help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Sends the report to stderr, so that stdout is the program's alone."""
    config.stash[_REDIRECTION] = redirection = contextlib.ExitStack()
    redirection.enter_context(contextlib.redirect_stdout(sys.stderr))


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.stash[_REDIRECTION].close()


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus() -> Generator[None, tuple[str, str, object], tuple[str, str, object]]:
    """One test needs no line of dots."""
    category, _, word = yield
    return category, "", word


_REDIRECTION = pytest.StashKey[contextlib.ExitStack]()
