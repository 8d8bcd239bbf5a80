"""Starts gangs, and keeps at most one alive."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic  # By name, or an ordinary test's mock would get the call.

import pytest

from disttest._config.options import Options
from disttest._controller import backends, other_plugins
from disttest._controller.gang import Gang, GangSettings
from disttest._controller.gang_spec import GangSpec
from disttest._controller.interrupts import Interrupts
from disttest._controller.lookout import Notify
from disttest._controller.step import Surroundings
from disttest._controller.terminal import TerminalQueue
from disttest._diagnosis.verdict import Verdict
from disttest._platform import rank_coverage
from disttest._platform.gpu.leases import Lease
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import Scratch
from disttest._protocol import commands
from disttest._zygote.client import ZYGOTE, Zygote

ABSL_FLAGS = pytest.StashKey[tuple[str, ...]]()
_HASH_SEED_VARIABLE = "PYTHONHASHSEED"
# Each takes an interpreter that imports torch, and two are enough for the ranks to disagree.
_HASH_SEEDS = 2


class Pool:
    """The zygotes of a run, and its one live gang."""

    def __init__(
        self, config: pytest.Config, options: Options, interrupts: Interrupts, notify_stuck: Notify
    ) -> None:
        self.backends = backends.Backends(options.share_gpu)
        self.gang: Gang | None = None
        self.stray_failures: list[Verdict] = []
        """The failed ends of gangs that no test was there to be charged with."""
        self._config = config
        self._options = options
        self._interrupts = interrupts
        self._surroundings = Surroundings(
            monotonic, lambda: interrupts.reason, TerminalQueue(config), notify_stuck
        )
        self._numbers = itertools.count()
        self._modules_wanted: dict[str, None] = {}
        self._seeded_zygotes: list[Zygote] = []

    @property
    def zygote(self) -> Zygote:
        if ZYGOTE not in self._config.stash:
            self._config.stash[ZYGOTE] = self._spawn(Scratch.create(), {})
        return self._config.stash[ZYGOTE]

    def zygotes_with_hash_seeds(self) -> Sequence[Zygote]:
        """Forks share their string hashes, so ranks differ only if their zygotes do."""
        if os.environ.get(_HASH_SEED_VARIABLE, "random") not in ("random", ""):
            return [self.zygote]
        while len(self._seeded_zygotes) < _HASH_SEEDS:
            seed = _hash_seed(self._options.seed, len(self._seeded_zygotes))
            zygote = self._spawn(self.zygote.scratch, {_HASH_SEED_VARIABLE: str(seed)})
            self._seeded_zygotes.append(zygote)
        for zygote in self._seeded_zygotes:
            zygote.import_modules(self.zygote.imported)
        return self._seeded_zygotes

    def new_path(self, kind: str) -> Path:
        """A name in the run's temporary folder that nothing has yet."""
        return self.zygote.scratch.root / f"{kind}-{next(self._numbers)}"

    def note_imports(self, verdict: Verdict) -> None:
        """Later gangs inherit the parts of torch that these ranks had to import."""
        for result in filter(None, (record.result for record in verdict.records)):
            self._modules_wanted.update(dict.fromkeys(result.torch_modules))

    def start(self, spec: GangSpec) -> Verdict:
        self.retire()
        needs_seeds = spec.torch_spawn or (spec.sanitize and spec.size > 1)
        zygotes = self.zygotes_with_hash_seeds() if needs_seeds else [self.zygote]
        for zygote in zygotes:
            zygote.import_modules(self._modules_wanted)
        self.gang = Gang(spec, self.new_path("gang"), zygotes, self._lease(spec), self._settings())
        return self.gang.start()

    def end(self, is_hurried: bool = False) -> Verdict | None:
        """Ends the live gang, and returns the verdict if that fails."""
        gang, self.gang = self.gang, None
        return gang.end(is_hurried) if gang else None

    def retire(self) -> None:
        """Ends a gang that is alive although its last test has been reported."""
        if failure := self.end():
            self.stray_failures.append(failure)

    def _settings(self) -> GangSettings:
        config, options = self._config, self._options
        order = functools.partial(
            commands.Fork,
            scratch=self.zygote.scratch.root,
            seed=options.seed,
            absl_flags=config.stash.get(ABSL_FLAGS, ()),
            coverage=rank_coverage.current_options(),
            pytest_options=other_plugins.options_for_ranks(config),
        )
        is_live = config.getoption("capture", "fd") in ("no", "tee-sys")
        is_live |= config.getoption("setupshow", False)
        return GangSettings(
            self._surroundings, order, options.case_timeout, options.diagnosis, is_live
        )

    def _spawn(self, scratch: Scratch, variables: dict[str, str]) -> Zygote:
        self._config.add_cleanup(scratch.remove)
        try:
            zygote = Zygote.spawn(self._config, scratch, self._options.preload, variables)
        except OSError as error:
            raise InfrastructureFailure.of(error, "start the process that forks ranks") from None
        self._config.add_cleanup(zygote.close)
        return zygote

    def _lease(self, spec: GangSpec) -> Lease | None:
        count = self.backends.gpus_needed(spec)
        if count and (obstacle := self.backends.obstacle(spec)):
            raise InfrastructureFailure(obstacle.message, "gpu")
        return Lease(self.backends.gpus, count, self._while_waiting(count)) if count else None

    def _while_waiting(self, count: int) -> Callable[[], None]:
        calls = itertools.count()

        def waiting() -> None:
            if self._interrupts.reason is not None:
                raise KeyboardInterrupt(f"{self._interrupts.reason} while waiting for GPUs")
            if next(calls) == 0:
                total = len(self.backends.gpus)
                text = f"\ndisttest: waiting for {count} of {total} GPUs, which other runs hold"
                print(text, file=sys.stderr, flush=True)

        return waiting


def _hash_seed(seed: int, index: int) -> int:
    """From 1, since 0 turns the hashes' randomness off."""
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest[:4]) % (2**32 - 1) + 1
