"""The options of the command, which the pytest plugin has too, as `--disttest-*`."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from disttest._config import backend_names
from disttest._config.bazel import BazelEnvironment
from disttest._config.process_context import DEFAULT_SEED

PLUGIN_PREFIX = "--disttest-"
LARGEST_WORLD = 256
DEFAULT_TIMEOUT = 300.0
_SANITIZE_VARIABLE = "DISTTEST_SANITIZE"


def _backends(text: str) -> list[str]:
    names = [text] if ":" in text else text.split(",")
    if not all(name.strip() for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name; write, say, gloo,nccl")
    return [backend_names.canonical(name.strip()) for name in names]


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, not {text!r}"
            )
        return int(text)

    return parse


def _world_sizes(text: str) -> list[int]:
    return list(map(_whole_number(1, LARGEST_WORLD), text.split(",")))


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


@dataclasses.dataclass(frozen=True)
class Option:
    """The definition of one option."""

    name: str
    help: str
    metavar: str | None = None
    """None for a switch."""
    parse: Callable[[str], Any] = str
    repeats: bool = False

    @property
    def argparse_keywords(self) -> dict[str, Any]:
        if self.metavar is None:
            return {"action": "store_true", "default": None, "help": self.help}
        action = "extend" if self.repeats else "store"
        return {"action": action, "type": self.parse, "metavar": self.metavar, "help": self.help}


OPTIONS = (
    Option(
        "backend",
        "gloo (the default), gloo_cuda, nccl or any name that torch knows; "
        "may repeat or be a comma list",
        "NAME",
        _backends,
        repeats=True,
    ),
    Option(
        "world-size",
        "how many ranks (default 2); may repeat or be a comma list",
        "N",
        _world_sizes,
        repeats=True,
    ),
    Option("case-timeout", f"the limit for each test (default {DEFAULT_TIMEOUT:g})", "S", _seconds),
    Option(
        "preload", "import this once, before ranks are forked", "MODULE", _modules, repeats=True
    ),
    Option(
        "seed",
        f"seeds torch, NumPy and random before each test (default {DEFAULT_SEED})",
        "N",
        _whole_number(0, 2**32 - 1),
    ),
    Option("seed-per-rank", "give each rank a seed of its own, derived from --seed"),
    Option("sanitize", "also look for diverged replicas, wrong partners and missing barriers"),
    Option("accept", "write changed expectations instead of failing"),
    Option("single-process", "treat every test as marked single_process"),
    Option("share-gpu", "put all ranks on one GPU"),
    Option("no-share-gpu", "fail if there are fewer GPUs than ranks"),
    Option("recycle-after", "fork new ranks after this many tests", "N", _whole_number(1, 10**9)),
    Option("report-dir", "where failures leave logs (default disttest-report)", "DIR"),
    Option("no-diagnosis", "do not watch collectives: no deadlock or mismatch is then detected"),
    Option(
        "target-world-sizes",
        "set by dist_py_test: the world sizes of all its targets",
        "N",
        _world_sizes,
        repeats=True,
    ),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The values of all options for one run."""

    backends: tuple[str, ...]
    """Empty if not given, like the next."""
    world_sizes: tuple[int, ...]
    case_timeout: float
    preload: tuple[str, ...]
    seed: int
    seed_per_rank: bool
    sanitize: bool
    accept: bool
    single_process: bool
    share_gpu: bool | None
    """None to share only when there are too few."""
    recycle_after: int | None
    report_dir: Path | None
    diagnosis: bool
    target_world_sizes: tuple[int, ...]
    any_given: bool

    @classmethod
    def read(cls, parsed: argparse.Namespace) -> Options:
        given = {
            option.name: getattr(parsed, f"disttest_{option.name.replace('-', '_')}", None)
            for option in OPTIONS
        }
        if given["share-gpu"] and given["no-share-gpu"]:
            raise ValueError("give either --share-gpu or --no-share-gpu, not both")
        if given["sanitize"] and given["no-diagnosis"]:
            raise ValueError("--sanitize needs to watch the collectives: leave out --no-diagnosis")
        seeds = (given["seed"], BazelEnvironment.read().seed, DEFAULT_SEED)
        return cls(
            backends=tuple(dict.fromkeys(given["backend"] or ())),
            world_sizes=tuple(dict.fromkeys(given["world-size"] or ())),
            case_timeout=given["case-timeout"] or DEFAULT_TIMEOUT,
            preload=tuple(given["preload"] or ()),
            seed=next(seed for seed in seeds if seed is not None),
            seed_per_rank=bool(given["seed-per-rank"]),
            sanitize=bool(given["sanitize"]) or os.environ.get(_SANITIZE_VARIABLE) == "1",
            accept=bool(given["accept"]),
            single_process=bool(given["single-process"]),
            share_gpu=False if given["no-share-gpu"] else given["share-gpu"],
            recycle_after=given["recycle-after"],
            report_dir=Path(given["report-dir"]).absolute() if given["report-dir"] else None,
            diagnosis=not given["no-diagnosis"],
            target_world_sizes=tuple(given["target-world-sizes"] or ()),
            any_given=any(value is not None for value in given.values()),
        )
