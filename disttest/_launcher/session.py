"""The pytest plugin that the command adds, by name, so that xdist's workers get it too.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Generator, Sequence

import pytest

from disttest import _plugin
from disttest._config import absl_flags, process_context
from disttest._config.options import likely_meant
from disttest._gang.interrupts import INTERRUPTS
from disttest._launcher import guard

pytest_plugins = ["disttest._launcher.addopts", "disttest._launcher.file_names"]


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # Under Bazel, or from a checkout, no entry point does this.
    if not pluginmanager.has_plugin("disttest"):
        pluginmanager.register(_plugin, "disttest")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if getattr(config.option, "reportchars", None) == "fE":  # pytest's default hides skips.
        config.option.reportchars = "fEs"


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """Sets aside each `--name=value` that pytest and the conftests do not know, for absl."""
    try:
        result = yield
    finally:
        _stop_if_interrupted(early_config)
    if any(arg.startswith("--") and not arg.startswith("--disttest-") for arg in args):
        known, unknown = parser.parse_known_and_unknown_args(args)
        # argparse takes an unknown option with a space in its value for a path.
        flags = tuple(arg for arg in (*unknown, *known.file_or_dir) if arg.startswith("--"))
        for flag, following in itertools.pairwise(args):
            # pytest would take the value for a path, and complain of that instead.
            path = following.partition("::")[0]
            is_value = following in known.file_or_dir and not (
                os.path.isdir(path) or path.endswith(".py")
            )
            if flag in flags and "=" not in flag and is_value and following not in flags:
                if likely_meant(flag):
                    raise _unknown([flag])
                raise pytest.UsageError(
                    f"{following} is no test file or folder. If it is the value of the absl flag "
                    f"{flag}, write {flag}={following}"
                )
        args[:] = [arg for arg in args if arg not in flags]
        early_config.stash[absl_flags.GIVEN] = flags
    return result


def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config) -> None:
    if session.testsfailed or config.pluginmanager.has_plugin(process_context.RANK_PLUGIN):
        return
    unknown = list(config.stash.get(absl_flags.GIVEN, ()))
    if "absl.flags" in sys.modules:
        from absl import flags

        try:
            unknown = absl_flags.parse(unknown)
        except flags.Error as error:
            raise pytest.UsageError(error) from None
    if unknown:
        raise _unknown(unknown)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    _stop_if_interrupted(session.config)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    if INTERRUPTS in session.config.stash:  # Not in a rank.
        guard.note_results()


def _stop_if_interrupted(config: pytest.Config) -> None:
    """An import may have swallowed the KeyboardInterrupt, or turned it into another error."""
    if (interrupts := config.stash.get(INTERRUPTS, None)) and interrupts.reason:
        raise KeyboardInterrupt(interrupts.reason)


def _unknown(flags: Sequence[str]) -> pytest.UsageError:
    meant = ", ".join(filter(None, map(likely_meant, flags)))
    return pytest.UsageError(
        f"unknown option {' '.join(flags)}: neither disttest, pytest nor an absl flag of the tests "
        f"has that name. {f'Did you mean {meant}?' if meant else 'See disttest --help'}"
    )
