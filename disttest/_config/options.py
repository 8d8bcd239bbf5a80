"""The options of the command, which the pytest plugin has too, as `--disttest-*`."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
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
"""On one host, with all ranks alive at once."""
LARGEST_DRY_WORLD = 16384
LARGER_WORLDS = f"dry_run and --join-job take up to {LARGEST_DRY_WORLD}"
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
        "gloo (the default), nccl_sim, dry_run, gloo_cuda, nccl or any name that torch knows; "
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
    Option(
        "simulate-nodes",
        "split the ranks evenly among this many nodes on this host; may repeat or be a comma list",
        "N",
        _world_sizes,
        repeats=True,
    ),
    Option("join-job", "run one world on all the processes of the torchrun or Slurm job"),
    Option("shared-dir", "with --join-job, a folder that all hosts share, for tmp_path", "DIR"),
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
    Option("watch", "stay in the foreground, and rerun when a file changes"),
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
    Option(
        "target-nodes",
        "set by dist_py_test: the numbers of nodes of all its targets",
        "N",
        _world_sizes,
        repeats=True,
    ),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The values of all options for one run."""

    backends: tuple[str, ...]
    """Empty if not given, like the next two."""
    world_sizes: tuple[int, ...]
    nodes: tuple[int, ...]
    join_job: bool
    shared_dir: Path | None
    case_timeout: float
    preload: tuple[str, ...]
    seed: int
    seed_per_rank: bool
    sanitize: bool
    watch: bool
    accept: bool
    single_process: bool
    share_gpu: bool | None
    """None to share only when there are too few."""
    recycle_after: int | None
    report_dir: Path | None
    diagnosis: bool
    target_world_sizes: tuple[int, ...]
    target_nodes: tuple[int, ...]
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
        _check_topology(given)
        seeds = (given["seed"], BazelEnvironment.read().seed, DEFAULT_SEED)
        return cls(
            backends=tuple(dict.fromkeys(given["backend"] or ())),
            world_sizes=tuple(dict.fromkeys(given["world-size"] or ())),
            nodes=tuple(dict.fromkeys(given["simulate-nodes"] or ())),
            join_job=bool(given["join-job"]),
            shared_dir=Path(given["shared-dir"]).absolute() if given["shared-dir"] else None,
            case_timeout=given["case-timeout"] or DEFAULT_TIMEOUT,
            preload=tuple(given["preload"] or ()),
            seed=next(seed for seed in seeds if seed is not None),
            seed_per_rank=bool(given["seed-per-rank"]),
            sanitize=bool(given["sanitize"]) or os.environ.get(_SANITIZE_VARIABLE) == "1",
            watch=bool(given["watch"]),
            accept=bool(given["accept"]),
            single_process=bool(given["single-process"]),
            share_gpu=False if given["no-share-gpu"] else given["share-gpu"],
            recycle_after=given["recycle-after"],
            report_dir=Path(given["report-dir"]).absolute() if given["report-dir"] else None,
            diagnosis=not given["no-diagnosis"],
            target_world_sizes=tuple(given["target-world-sizes"] or ()),
            target_nodes=tuple(given["target-nodes"] or ()),
            any_given=any(value is not None for value in given.values()),
        )


def uneven_split(size: int, nodes: int) -> str | None:
    """Why that many ranks cannot be split among that many nodes, if they cannot."""
    if size % nodes == 0:
        return None
    return (
        f"a world of {size} does not divide evenly among {nodes} nodes. Choose a world size that "
        f"is a multiple of {nodes}"
    )


def too_large(size: int, backend: str) -> str | None:
    return None if size <= LARGEST_WORLD or backend == backend_names.DRY_RUN else _wrong_size(size)


def _check_topology(given: dict[str, Any]) -> None:
    sizes = given["world-size"] or ()
    if given["join-job"] and given["simulate-nodes"]:
        raise ValueError("the nodes of --join-job are real: leave out --simulate-nodes")
    if given["shared-dir"] and not given["join-job"]:
        raise ValueError("--shared-dir is for the hosts of --join-job: give both, or neither")
    for size, nodes in itertools.product(sizes, given["simulate-nodes"] or ()):
        if problem := uneven_split(size, nodes):
            raise ValueError(f"--simulate-nodes: {problem}")
    for size, backend in itertools.product(sizes, given["backend"] or [""]):
        if not given["join-job"] and (problem := too_large(size, backend)):
            raise ValueError(f"--world-size {problem}")
