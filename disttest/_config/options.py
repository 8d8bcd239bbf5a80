"""The options, each declared once for the command, the plugin, the marker and its variable."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from disttest import _backends
from disttest._config.bazel import BazelEnvironment
from disttest._config.hash_seeds import DEFAULT_SEED
from disttest._config.process_context import read_switch
from disttest._config.program import Program
from disttest._frozen import frozen

PLUGIN_PREFIX = "--disttest-"
LARGEST_WORLD = 256
"""On one host, with all ranks alive at once."""
LARGEST_DRY_WORLD = 16384
LARGER_WORLDS = f"dry_run and --join-job take up to {LARGEST_DRY_WORLD}"
DEFAULT_TIMEOUT = 300.0


class BadArgument(Exception):
    """A mistake in the command's arguments, with what to write instead."""


def _backend_names(text: str) -> list[str]:
    names = [text] if ":" in text else text.split(",")
    if not all(name.strip() for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name; write, say, gloo,nccl")
    return [_backends.canonical(name.strip()) for name in names]


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, not {text!r}"
            )
        return int(text)

    return parse


def _world_sizes(text: str) -> list[int]:
    sizes = text.split(",")
    for size in sizes:
        if not size.strip().isdecimal() or not 1 <= int(size) <= LARGEST_DRY_WORLD:
            raise argparse.ArgumentTypeError(_wrong_size(size))
    return list(map(int, sizes))


def _wrong_size(size: object) -> str:
    return f"must be a whole number from 1 to {LARGEST_WORLD}, not {size!r}. {LARGER_WORLDS}"


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


def _modules(text: str) -> list[str]:
    names = text.split(",")
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"must name modules, such as my.models, not {text!r}")
    return names


def _kinds(text: str) -> list[str]:
    return [kind.strip() for kind in text.split(",")]


def _crash_points(text: str) -> list[str]:
    if not all(re.fullmatch(r"\d+(\.\d+)*\+\d+", each) for each in text.split(",")):
        raise argparse.ArgumentTypeError(f"must be an id such as 7.4+2, not {text!r}")
    return text.split(",")


def _folder(text: str) -> Path:
    return Path(text).absolute()


class MarkerArgument(NamedTuple):
    """An argument of the `distributed` marker."""

    is_valid: Callable[[Any], bool]
    expected: str
    """Completes "it must be ..."."""


def listed(value: Any) -> list[Any]:
    """A marker takes one value in place of a list."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _is_size(value: object) -> bool:
    return type(value) is int and 1 <= value <= LARGEST_DRY_WORLD


def _each(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: bool(listed(value)) and all(map(is_valid, listed(value)))


_SIZE = MarkerArgument(_is_size, f"a whole number from 1 to {LARGEST_WORLD} ({LARGER_WORLDS})")
_SIZES = MarkerArgument(_each(_is_size), f"{_SIZE.expected}, or a list of them")
_NAMES = MarkerArgument(
    _each(lambda name: isinstance(name, str) and bool(name)), "a name or a list"
)
_SWITCH = MarkerArgument(lambda value: isinstance(value, bool), "True or False")
_SECONDS = MarkerArgument(
    lambda value: type(value) in (int, float) and 0 < value <= sys.float_info.max,
    "a finite number of seconds above 0",
)


@frozen
class Option:
    """The declaration of one option."""

    name: str
    help: str
    metavar: str | None = None
    """None for a switch."""
    parse: Callable[[str], Any] = str
    repeats: bool = False
    marker: tuple[str, MarkerArgument] | None = None
    """The marker's argument that sets it for one test, or adds to it if it repeats."""
    variable: str | None = None
    """The environment variable that turns the switch on."""
    negation: str | None = None
    """The help for `no-NAME`, if the switch has that form too. With neither, its value is None."""
    is_negated: bool = False

    @property
    def forms(self) -> list[Option]:
        if self.negation is None:
            return [self]
        return [self, Option(f"no-{self.name}", self.negation, is_negated=True)]

    @property
    def attribute(self) -> str:
        """Where pytest keeps its value."""
        name = self.name.removeprefix("no-") if self.is_negated else self.name
        return f"disttest_{name.replace('-', '_')}"

    @property
    def argparse_keywords(self) -> dict[str, Any]:
        if self.metavar is None:
            action = "store_false" if self.is_negated else "store_true"
            return {"action": action, "dest": self.attribute, "default": None, "help": self.help}
        action = "extend" if self.repeats else "store"
        return {"action": action, "type": self.parse, "metavar": self.metavar, "help": self.help}


def _option(name: str, help: str, *how: Any, default: Any = None, **more: Any) -> Any:
    option = Option(name, help, *how, **more)
    default = () if option.repeats else default if option.metavar or option.negation else False
    return dataclasses.field(default=default, metadata={"option": option})


def _list(name: str, help: str, metavar: str, parse: Callable[[str], Any], **more: Any) -> Any:
    return _option(name, f"{help}; may repeat or be a comma list", metavar, parse, True, **more)


@frozen
class Options:
    """The values of all options, for one run or one test."""

    backends: tuple[str, ...] = _list(
        "backend",
        "gloo (the default), nccl_sim, dry_run, gloo_cuda, nccl or any name that torch knows",
        "NAME",
        _backend_names,
    )
    world_sizes: tuple[int, ...] = _list(
        "world-size", "how many ranks (default 2)", "N", _world_sizes
    )
    nodes: tuple[int, ...] = _list(
        "simulate-nodes",
        "split the ranks evenly among this many nodes on this host",
        "N",
        _world_sizes,
    )
    join_job: bool = _option(
        "join-job", "run one world on all the processes of the torchrun or Slurm job"
    )
    shared_dir: Path | None = _option(
        "shared-dir", "with --join-job, a folder that all hosts share, for tmp_path", "DIR", _folder
    )
    case_timeout: float = _option(
        "case-timeout",
        f"the limit for each test (default {DEFAULT_TIMEOUT:g}; none for `disttest run`)",
        "S",
        _seconds,
        default=DEFAULT_TIMEOUT,
        marker=("timeout", _SECONDS),
    )
    preload: tuple[str, ...] = _list(
        "preload", "import this once, before ranks are forked", "MODULE", _modules
    )
    seed: int = _option(
        "seed",
        f"seeds torch, NumPy and random before each test (default {DEFAULT_SEED})",
        "N",
        _whole_number(0, 2**32 - 1),
        default=DEFAULT_SEED,
    )
    seed_per_rank: bool | None = _option(
        "seed-per-rank",
        "keep each rank's own seed even in TestCase.setUp, which otherwise seeds them alike",
        negation="give all ranks --seed, and not each a seed of its own that is derived from it",
        marker=("seed_per_rank", _SWITCH),
    )
    sanitize: bool = _option(
        "sanitize",
        "also hold a rank back, so that a missing barrier shows",
        marker=("sanitize", _SWITCH),
        variable="DISTTEST_SANITIZE",
    )
    same_as_one_rank: bool = _option(
        "same-as-one-rank",
        "also run each test that trains on one rank, and fail if it trains another model there",
        marker=("same_as_one_rank", _SWITCH),
    )
    check_resume: bool = _option(
        "check-resume",
        "run each test again from every state in which a kill could leave world.tmp_path, and fail "
        "unless it goes on as the same run",
    )
    resume_world_sizes: tuple[int, ...] = _list(
        "resume-world-size", "the same, resuming on this many ranks", "N", _world_sizes
    )
    crash_points: tuple[str, ...] = _list(
        "crash-point", "the same, from this point of a rerun line alone", "ID", _crash_points
    )
    allow: tuple[str, ...] = _list(
        "allow", "let findings of this kind pass", "KIND", _kinds, marker=("allow", _NAMES)
    )
    watch: bool = _option("watch", "stay in the foreground, and rerun when a file changes")
    accept: bool = _option("accept", "write changed expectations instead of failing")
    single_process: bool = _option("single-process", "treat every test as marked single_process")
    share_gpu: bool = _option("share-gpu", "put all ranks on one GPU")
    no_share_gpu: bool = _option("no-share-gpu", "fail if there are fewer GPUs than ranks")
    recycle_after: int | None = _option(
        "recycle-after", "fork new ranks after this many tests", "N", _whole_number(1, 10**9)
    )
    report_dir: Path | None = _option(
        "report-dir", "where failures leave logs (default disttest-report)", "DIR", _folder
    )
    no_diagnosis: bool = _option(
        "no-diagnosis", "do not watch collectives: no deadlock or mismatch is then detected"
    )
    target_world_sizes: tuple[int, ...] = _list(
        "target-world-sizes",
        "set by dist_py_test: the world sizes of all its targets",
        "N",
        _world_sizes,
    )
    target_nodes: tuple[int, ...] = _list(
        "target-nodes",
        "set by dist_py_test: the numbers of nodes of all its targets",
        "N",
        _world_sizes,
    )
    program: Program | None = None
    """That of `disttest run`."""
    any_given: bool = False
    from_variables: tuple[tuple[str, object], ...] = ()
    """The options that came from variables, which a rerun need not have."""

    @classmethod
    def read(cls, parsed: argparse.Namespace) -> Options:
        """Raises ValueError for a bad variable, and for options that do not go together."""
        given: dict[str, Any] = {}
        implied: dict[str, Any] = {}
        for field, option in _OPTIONS_BY_FIELD.items():
            value = getattr(parsed, option.attribute, None)
            if value is not None:
                given[field] = tuple(dict.fromkeys(value)) if option.repeats else value
            if option.variable and read_switch(option.variable):
                implied[field] = True
        if (seed := BazelEnvironment.read().seed) is not None:
            implied["seed"] = seed
        names = (
            (_OPTIONS_BY_FIELD[field].name, implied[field]) for field in implied.keys() - given
        )
        program = getattr(parsed, "disttest_program", None)
        values = ({"program": program, "case_timeout": math.inf} if program else {}) | implied
        options = cls(**values | given, any_given=bool(given), from_variables=tuple(sorted(names)))
        options._check()
        return options

    @property
    def asks_to_resume(self) -> bool:
        return self.check_resume or bool(self.resume_world_sizes or self.crash_points)

    def marked(self, arguments: dict[str, Any]) -> Options:
        """These options for a test whose marker has those arguments."""
        changes: dict[str, Any] = {}
        for field, option in _OPTIONS_BY_FIELD.items() if arguments else ():
            if option.marker and (value := arguments.get(option.marker[0])) is not None:
                changes[field] = (
                    (*getattr(self, field), *listed(value)) if option.repeats else value
                )
        return dataclasses.replace(self, **changes) if changes else self

    def _check(self) -> None:
        if self.share_gpu and self.no_share_gpu:
            raise ValueError("give either --share-gpu or --no-share-gpu, not both")
        if self.sanitize and self.no_diagnosis:
            is_implied = "sanitize" in dict(self.from_variables)
            source = _OPTIONS_BY_FIELD["sanitize"].variable if is_implied else "--sanitize"
            raise ValueError(f"{source} needs to watch the collectives: leave out --no-diagnosis")
        if self.same_as_one_rank and self.no_diagnosis:
            raise ValueError(
                "--same-as-one-rank needs to watch the ranks: leave out --no-diagnosis"
            )
        if self.asks_to_resume and self.no_diagnosis:
            raise ValueError("--check-resume needs to watch the ranks: leave out --no-diagnosis")
        if problem := too_large(max(self.resume_world_sizes, default=1), ""):
            raise ValueError(f"--resume-world-size {problem}")
        if self.join_job and self.nodes:
            raise ValueError("the nodes of --join-job are real: leave out --simulate-nodes")
        if self.shared_dir and not self.join_job:
            raise ValueError("--shared-dir is for the hosts of --join-job: give both, or neither")
        for size, nodes in itertools.product(self.world_sizes, self.nodes):
            if problem := uneven_split(size, nodes):
                raise ValueError(f"--simulate-nodes: {problem}")
        for size, backend in itertools.product(self.world_sizes, self.backends or [""]):
            if not self.join_job and (problem := too_large(size, backend)):
                raise ValueError(f"--world-size {problem}")


_OPTIONS_BY_FIELD: dict[str, Option] = {
    each.name: each.metadata["option"] for each in dataclasses.fields(Options) if each.metadata
}
OPTIONS = tuple(form for option in _OPTIONS_BY_FIELD.values() for form in option.forms)
OPTION_BY_FLAG = {f"--{option.name}": option for option in OPTIONS}
MARKER_ARGUMENTS = {
    # These select among the run's combinations, or have no option.
    "world_size": _SIZES,
    "backend": _NAMES,
    "nodes": _SIZES,
    "min_world_size": _SIZE,
    "phases": MarkerArgument(
        lambda value: _SIZES.is_valid(value) and type(value) is not int, "a list of sizes"
    ),
    "resume": MarkerArgument(
        lambda value: (
            isinstance(value, bool)
            or (_SIZES.is_valid(value) and max(listed(value)) <= LARGEST_WORLD)
        ),
        f"True, False, or a list of world sizes up to {LARGEST_WORLD}",
    ),
    **dict.fromkeys(("fresh", "init", "check_collectives", "own_gpus"), _SWITCH),
    **dict(option.marker for option in OPTIONS if option.marker),
}


def likely_meant(flag: str) -> str | None:
    """The option of ours that an unknown one may be a misspelling of."""
    import difflib

    name = flag.partition("=")[0].lower().replace("_", "-")
    return next(iter(difflib.get_close_matches(name, OPTION_BY_FLAG, 1, 0.8)), None)


def uneven_split(size: int, nodes: int) -> str | None:
    """Why that many ranks cannot be split among that many nodes, if they cannot."""
    if size % nodes == 0:
        return None
    return (
        f"a world of {size} does not divide evenly among {nodes} nodes. Choose a world size that "
        f"is a multiple of {nodes}"
    )


def too_large(size: int, backend: str) -> str | None:
    return None if size <= LARGEST_WORLD or backend == _backends.DRY_RUN.name else _wrong_size(size)
