"""Turns the command's arguments into pytest's, before anything slow is imported."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import os
import shlex
from collections.abc import Sequence

from disttest._config import process_context
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import OPTIONS, PLUGIN_PREFIX

_ADDOPTS_VARIABLE = "PYTEST_ADDOPTS"
_COMMAND_LINE_ONLY = ("watch", "join-job")
# The command line adds to these lists of addopts, and replaces every other option.
_CUMULATIVE = ("allow", "preload")


class BadArgument(Exception):
    """A mistake in the arguments, with what to write instead."""


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The command line, translated."""

    for_pytest: list[str]
    preload: list[str]
    watch: bool


def help_text() -> str:
    parser = argparse.ArgumentParser(
        prog="disttest",
        usage="disttest [options] PATH... [pytest options] [--absl_flag=value]",
        description="Runs each test on every rank of a torch.distributed process group.",
        epilog="Every other option goes to pytest: see pytest --help. Exit codes are pytest's.",
    )
    for option in OPTIONS:
        parser.add_argument(f"--{option.name}", **option.argparse_keywords)
    return parser.format_help()


def translate(argv: Sequence[str], bazel: BazelEnvironment) -> Arguments:
    """Also translates PYTEST_ADDOPTS, in place."""
    given = _with_prefix(argv)
    _translate_variable(given)
    lists = (each.partition("=")[2] for each in given if _option_name(each) == "preload")
    preload = [module for each in lists for module in each.split(",")]
    passed_on = [each for each in given if _option_name(each) != "watch"]  # Each run is ordinary.
    # The user's own arguments come later, and so win.
    for_pytest = ["-p", process_context.LAUNCHER_PLUGIN, *_bazel_defaults(bazel), *passed_on]
    return Arguments(for_pytest, preload, watch=passed_on != given)


def translate_addopts(addopts: Sequence[str], later: Sequence[str], source: str) -> list[str]:
    """Translates `addopts`, less the options of ours that the translated `later` overrides."""
    try:
        translated = _with_prefix(addopts)
    except BadArgument as error:
        raise BadArgument(f"in {source}: {error}") from None
    overridden = {_option_name(each).removeprefix("no-") for each in later} - {"", *_CUMULATIVE}
    kept = [each for each in translated if _option_name(each).removeprefix("no-") not in overridden]
    for name in map(_option_name, kept):
        if name in _COMMAND_LINE_ONLY:
            raise BadArgument(
                f"--{name} cannot be in {source}, since disttest acts on it before pytest starts. "
                "Move it to the command line"
            )
    return kept


def _translate_variable(later: Sequence[str]) -> None:
    """pytest would take the `out` of `--report-dir out` for a path, and seek its settings there."""
    if text := os.environ.get(_ADDOPTS_VARIABLE):
        try:
            addopts = shlex.split(text)
        except ValueError as error:
            raise BadArgument(f"in {_ADDOPTS_VARIABLE}: {error}") from None
        translated = translate_addopts(addopts, later, _ADDOPTS_VARIABLE)
        os.environ[_ADDOPTS_VARIABLE] = shlex.join(translated)


def _with_prefix(argv: Sequence[str]) -> list[str]:
    """Checks each option of ours, and spells it as one argument of the plugin."""
    options = {f"--{option.name}": option for option in OPTIONS}
    result = []
    tokens = iter(argv)
    for token in tokens:
        flag, equals, value = token.partition("=")
        option = options.get(flag.replace(PLUGIN_PREFIX, "--", 1))
        if option is None:
            result.append(token)
            continue
        translated = PLUGIN_PREFIX + option.name
        if option.metavar is None:
            if equals:
                raise BadArgument(f"{flag} takes no value")
            result.append(translated)
            continue
        if not equals and (value := next(tokens, "")) == "":
            raise BadArgument(f"{flag} needs a value: {option.help}")
        try:
            option.parse(value)
        except argparse.ArgumentTypeError as error:
            raise BadArgument(f"{flag} {error}") from None
        result.append(f"{translated}={value}")
    return result


def _option_name(argument: str) -> str:
    """The name of a translated option of ours, or "" for any other argument."""
    flag = argument.partition("=")[0]
    return flag.removeprefix(PLUGIN_PREFIX) if flag.startswith(PLUGIN_PREFIX) else ""


def likely_meant(flag: str) -> str | None:
    """The option of ours that an unknown one may be a misspelling of."""
    name = flag.partition("=")[0].lower().replace("_", "-")
    close = difflib.get_close_matches(name, [f"--{option.name}" for option in OPTIONS], 1, 0.8)
    return next(iter(close), None)


def _bazel_defaults(bazel: BazelEnvironment) -> list[str]:
    defaults = []
    if bazel.xml_file is not None:
        defaults.append(f"--junitxml={bazel.xml_file}")
    if bazel.fail_fast:
        defaults.append("--exitfirst")
    if bazel.target is not None:
        defaults.append("--rootdir=.")
        if bazel.tmp_dir is not None:  # The runfiles are not ours to write to.
            defaults += ["-o", f"cache_dir={bazel.tmp_dir / 'pytest-cache'}"]
    return defaults
