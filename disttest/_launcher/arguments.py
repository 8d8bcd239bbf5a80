"""Turns the command's arguments into pytest's, before anything slow is imported."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Sequence

from disttest._config import process_context
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import OPTION_BY_FLAG, PLUGIN_PREFIX, BadArgument
from disttest._config.program import Program
from disttest._frozen import frozen

_RUN = "run"
_ADDOPTS_VARIABLE = "PYTEST_ADDOPTS"
_COMMAND_LINE_ONLY = ("watch", "join-job")
# The command line adds to these lists of addopts, and replaces every other option.
_CUMULATIVE = ("allow", "preload")


@frozen
class Arguments:
    """The command line, translated."""

    for_pytest: list[str]
    preload: list[str]
    watch: bool
    program: Program | None
    has_options: bool
    """Whether the user gave disttest anything but the program."""


def asks_for_help(argv: Sequence[str]) -> bool:
    """Not if the word is among the arguments of a script or a command."""
    own = argv[1:2] if argv[:1] == [_RUN] else argv
    return "-h" in own or "--help" in own


def help_text() -> str:
    from disttest._launcher.run.arguments import USAGE

    parser = argparse.ArgumentParser(
        prog="disttest",
        usage=f"disttest [options] PATH... [pytest options] [--absl_flag=value]\n       {USAGE}",
        description="Runs each test on every rank of a torch.distributed process group. `run` "
        "runs a script there in place of torchrun, or watches the ranks that a command starts.",
        epilog="Every other option goes to pytest: see pytest --help. Exit codes are pytest's.",
    )
    for flag, option in OPTION_BY_FLAG.items():
        parser.add_argument(flag, **option.argparse_keywords)
    return parser.format_help()


def translate(argv: Sequence[str], bazel: BazelEnvironment) -> Arguments:
    """Also translates PYTEST_ADDOPTS, in place."""
    program, own = None, ["-p", process_context.LAUNCHER_PLUGIN, *_bazel_defaults(bazel)]
    if argv[:1] == [_RUN]:
        from disttest._launcher.run import arguments as of_run

        argv, program = of_run.split(argv[1:])
        own = [*(own if program.script else own[2:]), *of_run.for_pytest(program)]
        if program.script:
            os.environ.pop(_ADDOPTS_VARIABLE, None)
    given = _with_prefix(argv)
    if program is None:
        _refuse_late_run(given)
        _translate_variable(given)
    lists = (each.partition("=")[2] for each in given if _option_name(each) == "preload")
    preload = [module for each in lists for module in each.split(",")]
    passed_on = [each for each in given if _option_name(each) != "watch"]  # Each run is ordinary.
    # The user's own arguments come later, and so win.
    return Arguments([*own, *passed_on], preload, passed_on != given, program, bool(given))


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


def _refuse_late_run(given: Sequence[str]) -> None:
    first = next((each for each in given if not _option_name(each)), None)
    if first == _RUN and not os.path.exists(_RUN):
        raise BadArgument("`run` must come first: disttest run [options] SCRIPT")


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
    result = []
    tokens = iter(argv)
    for token in tokens:
        flag, equals, value = token.partition("=")
        option = OPTION_BY_FLAG.get(flag.replace(PLUGIN_PREFIX, "--", 1))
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
