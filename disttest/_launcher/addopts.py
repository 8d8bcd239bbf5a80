"""The pytest plugin that lets `addopts` hold the command's options, without their prefix.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import copy
from collections.abc import Generator

import pytest

from disttest._config.options import BadArgument
from disttest._launcher import arguments
from disttest._zygote import imports


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """Runs before the fork point, which was registered earlier."""
    known = early_config.known_args_namespace
    count = len(early_config.getini("addopts"))  # pytest has put them first.
    source = f"the addopts of {early_config.inipath or '-o'}"
    try:
        translated = arguments.translate_addopts(args[:count], args[count:], source)
    except BadArgument as error:
        raise pytest.UsageError(error) from None
    if translated != args[:count]:
        args[:count] = translated
        # pytest has taken the 4 of `--world-size 4` for a path, and is about to seek conftests.
        again = parser.parse_known_args(args, copy.copy(early_config.option))
        vars(known).update(vars(again), confcutdir=known.confcutdir)
    if early_config.invocation_params.plugins:  # An xdist worker has no fork point.
        imports.preload(known.disttest_preload or ())
    return (yield)
