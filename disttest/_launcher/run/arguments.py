"""Splits the arguments of `disttest run` into its options and its program."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from disttest._config.options import OPTION_BY_FLAG, PLUGIN_PREFIX, BadArgument, likely_meant
from disttest._config.program import Program

USAGE = "disttest run [options] SCRIPT [ARG...]\n       disttest run [options] -- COMMAND..."
_PYTESTS_WITH_VALUE = ("--junitxml", "--junit-xml", "--color", "--tb", "-o", "-p", "-r", "-W")
_FOR_COMMANDS = ("allow", "backend", "case-timeout", "report-dir", "sanitize")
_TORCHRUNS = {
    "nproc-per-node": "Write --world-size N",
    "nnodes": "Write --simulate-nodes N, or see --join-job",
    **dict.fromkeys(("standalone", "node-rank", "master-addr", "master-port"), "Leave it out"),
    **dict.fromkeys(("rdzv-backend", "rdzv-endpoint", "rdzv-id", "max-restarts"), "Leave it out"),
}
# A program is no test of the project's, so pytest's settings and plugins must not touch it.
_WITHOUT_PYTEST = (
    *("-c", os.devnull, "--rootdir=.", "--noconftest", "--disable-plugin-autoload"),
    *("--capture=no", "--assert=plain", "--quiet"),
)
_PLUGINS_LEFT_OUT = ("cacheprovider", "logging", "threadexception", "unraisableexception")


def split(argv: Sequence[str]) -> tuple[list[str], Program]:
    """Takes what follows `run`. The options end at the first word that is not one."""
    options, rest = [], list(argv)
    while rest and rest[0].startswith("-") and rest[0] not in ("--", "-m"):
        options.append(word := rest.pop(0))
        _refuse_if_foreign(_flag(word))
        own = OPTION_BY_FLAG.get(_flag(word))
        takes_value = own.metavar is not None if own else word in _PYTESTS_WITH_VALUE
        if takes_value and "=" not in word and rest[:1] != ["--"]:
            options += rest[:1]
            del rest[:1]
    if not rest or rest in (["--"], ["-m"]):
        raise BadArgument(f"there is nothing to run.\nusage: {USAGE}")
    if rest[0] == "--":
        return options, _command(rest[1:], options)
    if rest[0] == "-m":
        return options, _script(_file_of(rest[1]), rest[1], rest[2:])
    return options, _script(rest[0], None, rest[1:])


def for_pytest(program: Program) -> list[str]:
    """The arguments that make it the one test."""
    left_out = [f"-pno:{name}" for name in _PLUGINS_LEFT_OUT]
    common = [*_WITHOUT_PYTEST, *left_out, program.as_option]
    if program.script is None:
        return common
    script = os.path.abspath(program.script)
    return [*common, f"-p{__package__}.script", f"--confcutdir={os.path.dirname(script)}", script]


def _flag(word: str) -> str:
    return word.partition("=")[0].replace(PLUGIN_PREFIX, "--", 1)


def _refuse_if_foreign(flag: str) -> None:
    if remedy := _TORCHRUNS.get(flag.removeprefix("--").replace("_", "-")):
        raise BadArgument(
            f"{flag} is an option of torchrun. {remedy}. Or let torchrun start the ranks: "
            "disttest run -- torchrun ..."
        )
    if flag not in OPTION_BY_FLAG and (meant := likely_meant(flag)):
        raise BadArgument(f"unknown option {flag}. Did you mean {meant}?")


def _command(words: list[str], options: Sequence[str]) -> Program:
    name = words[0]
    if name.startswith("-"):
        raise BadArgument(f"{name} is no command. Put the options of disttest before the --")
    if shutil.which(name) is None:
        if name.endswith(".py") and os.path.isfile(name):
            remedy = f"Write `-- python {name}`, or leave out the -- to have disttest start ranks"
        elif "=" in name or " " in name:
            remedy = f"It needs a shell: write -- sh -c {shlex.quote(' '.join(words))}"
        elif os.path.isfile(name):
            remedy = f"Make it executable and give its path, or write `-- sh {name}`"
        else:
            remedy = "Check its spelling, and that it is on PATH"
        raise BadArgument(f"cannot run {name}: there is no such command. {remedy}")
    for flag in map(_flag, options):
        if flag in OPTION_BY_FLAG and OPTION_BY_FLAG[flag].name not in _FOR_COMMANDS:
            raise BadArgument(
                f"{flag} cannot apply to a command, which starts its own ranks. Leave it out, or "
                f"have disttest start them: disttest run {flag} ... SCRIPT"
            )
    return Program(words)


def _script(path: str, module: str | None, arguments: list[str]) -> Program:
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        if shutil.which(path) is None:
            raise BadArgument(f"cannot read the script {path}: {error.strerror}") from None
        source = b"#!"
    first_line = source.partition(b"\n")[0]
    is_other_language = first_line.startswith((b"#!", b"\x7fELF")) and b"python" not in first_line
    if not path.endswith(".py") and (is_other_language or path.endswith(".sh")):
        command = shlex.join([path, *arguments])
        raise BadArgument(f"{path} is no Python script. For a command: disttest run -- {command}")
    for flag in () if arguments[:1] == ["--"] else map(_flag, arguments):
        name = flag.removeprefix("--")
        is_known = any(f"--{each}".encode() in source for each in (name, name.replace("-", "_")))
        # Most scripts that take a seed have the option from a library.
        if flag in OPTION_BY_FLAG and not is_known and name != "seed":
            raise BadArgument(
                f"{flag} comes after {module or path}, which does not seem to have that option. "
                "For disttest, put it first. For the script, put -- right after its name"
            )
    return Program(arguments, path, module)


def _file_of(module: str) -> str:
    """Imports nothing, since the ranks must each make their own imports."""
    top, *others = module.split(".")
    find = importlib.machinery.PathFinder.find_spec
    spec = None
    if top.isidentifier():
        spec = find(top, [os.getcwd(), *sys.path]) or importlib.util.find_spec(top)
    for name in (*others, "__main__"):
        if spec and (spec.submodule_search_locations or name != "__main__"):
            spec = find(name, list(spec.submodule_search_locations or ()))
    if spec is None or not spec.has_location or spec.origin is None:
        raise BadArgument(f"cannot run -m {module}: there is no such module, or it has no __main__")
    return spec.origin
