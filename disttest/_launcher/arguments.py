"""Turns the command's arguments into pytest's, before anything slow is imported."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
from collections.abc import Sequence

from disttest._config import process_context
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import OPTIONS, PLUGIN_PREFIX


class BadArgument(Exception):
    """A mistake on the command line, with what to write instead."""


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
    options = {f"--{option.name}": option for option in OPTIONS}
    # The user's own arguments come later, and so win.
    for_pytest = ["-p", process_context.LAUNCHER_PLUGIN, *_bazel_defaults(bazel)]
    preload: list[str] = []
    watch = False
    tokens = iter(argv)
    for token in tokens:
        flag, equals, value = token.partition("=")
        option = options.get(flag.replace(PLUGIN_PREFIX, "--", 1))
        if option is None:
            for_pytest.append(token)
            continue
        translated = PLUGIN_PREFIX + option.name
        if option.metavar is None:
            if equals:
                raise BadArgument(f"{flag} takes no value")
            if option.name == "watch":  # Each run is an ordinary one.
                watch = True
            else:
                for_pytest.append(translated)
            continue
        if not equals and (value := next(tokens, "")) == "":
            raise BadArgument(f"{flag} needs a value: {option.help}")
        try:
            parsed = option.parse(value)
        except argparse.ArgumentTypeError as error:
            raise BadArgument(f"{flag} {error}") from None
        for_pytest.append(f"{translated}={value}")
        preload += parsed if option.name == "preload" else []
    return Arguments(for_pytest, preload, watch)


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
