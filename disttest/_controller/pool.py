"""Keeps at most one gang alive, and starts, steps and ends it."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import pytest

from disttest._config import backend_names, environment
from disttest._config.options import Options
from disttest._controller import backends
from disttest._controller.gang import Gang
from disttest._controller.interrupts import Interrupts
from disttest._controller.plans import GangSpec
from disttest._controller.step import Step
from disttest._controller.terminal import TerminalQueue
from disttest._diagnosis.records import Rules
from disttest._diagnosis.verdict import Verdict
from disttest._platform import rank_coverage
from disttest._platform.gpu.leases import Lease
from disttest._platform.gpu.placement import Placement
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands
from disttest._zygote.client import ZYGOTE, Zygote

ABSL_FLAGS = pytest.StashKey[tuple[str, ...]]()
# A short --case-timeout is meant for tests: imports and fixtures' teardown get at least these.
LEAST_START_TIMEOUT = 60.0
_LEAST_CLOSE_TIMEOUT = 10.0


class Pool:
    def __init__(self, config: pytest.Config, options: Options, interrupts: Interrupts) -> None:
        self.backends = backends.Backends(options.share_gpu)
        self.gang: Gang | None = None
        self.identity: object = None
        """What a test must ask for to be run on the live gang."""
        self.placement: Placement | None = None
        self._config = config
        self._options = options
        self._interrupts = interrupts
        self._terminal = TerminalQueue(config)
        self._lease: Lease | None = None
        self._numbers = itertools.count()
        self._modules_seen: dict[str, None] = {}
        self._spent_folders: list[Path] = []
        self._single_process = False

    @property
    def zygote(self) -> Zygote:
        config = self._config
        if ZYGOTE not in config.stash:
            args, folder = (
                list(map(str, config.invocation_params.args)),
                config.invocation_params.dir,
            )
            config.stash[ZYGOTE] = zygote = Zygote.spawn(
                args, folder, self._options.preload, sys.path
            )
            config.add_cleanup(zygote.close)
        return config.stash[ZYGOTE]

    def new_folder(self, kind: str) -> Path:
        """Not created yet."""
        return self.zygote.scratch.root / f"{kind}-{next(self._numbers)}"

    def start(self, spec: GangSpec, whole_environment: Mapping[str, str] | None = None) -> Verdict:
        """With `whole_environment` the ranks get that and no group, as torch's cases expect."""
        self.discard()
        self.placement = placement = self._place(spec)
        self.zygote.import_modules(self._modules_seen)
        self._single_process = spec.single_process
        is_live = self._config.getoption("capture", "fd") in ("no", "tee-sys")
        is_live |= self._config.getoption("setupshow", False)
        size = 1 if spec.single_process else spec.size
        self.gang = gang = Gang(self.zygote, self.new_folder("gang"), size, is_live)
        is_ours = whole_environment is None and not spec.single_process
        coverage = rank_coverage.current_options()

        def order_for(rank: int, files: commands.RankFiles) -> commands.Fork:
            variables = dict(whole_environment or {})
            if is_ours:
                variables |= environment.rank_variables(rank, size, gang.store.port)
                variables |= placement.variables(rank) if placement else {}
                variables |= {} if spec.init else {environment.AGENT_STORE_VARIABLE: "True"}
            elif placement:
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(placement.devices)
            return commands.Fork(
                None if spec.single_process else rank,
                size,
                files,
                variables,
                whole_environment is None,
                self._options.seed,
                self._config.stash.get(ABSL_FLAGS, ()),
                coverage,
            )

        gang.fork(order_for)
        rules = Rules("start-up", max(self._options.case_timeout, LEAST_START_TIMEOUT))
        return self.step(
            lambda rank: commands.Start(
                pids=tuple(member.pid for member in gang.members),
                backend=spec.backend,
                torch_backend=backend_names.torch_name(spec.backend)
                if is_ours and spec.init
                else None,
                store_file=gang.folder / "store",
                gpu=placement.index(rank) if placement and is_ours else None,
                held_port=gang.store.port if is_ours else None,
                observes=self._options.diagnosis,
            ),
            rules,
        )

    def step(self, command_for: Callable[[int], object], rules: Rules) -> Verdict:
        """A gang that fails is discarded."""
        assert self.gang is not None
        rules = dataclasses.replace(rules, single_process=self._single_process)
        verdict = Step(self.gang, rules, self._interrupts, self._terminal).run(command_for)
        for result in filter(None, (record.result for record in verdict.records)):
            self._modules_seen.update(dict.fromkeys(result.torch_modules))
        if verdict.outcome == "failed":
            self.discard()
        return verdict

    def forget_output(self, verdict: Verdict) -> None:
        """So that the next test's report does not repeat it."""
        for member, record in zip(
            self.gang.members if self.gang else (), verdict.records, strict=False
        ):
            if record.log_span is not None:
                member.output.forget(record.log_span)

    def close(self, is_sound: bool, has_fixtures: bool) -> Verdict | None:
        """Ends the gang in an orderly way, and returns the verdict if that fails."""
        timeout = max(self._options.case_timeout, _LEAST_CLOSE_TIMEOUT)
        failure = None
        if self.gang and has_fixtures:
            rules = Rules("teardown", timeout, check_collectives=is_sound)
            verdict = self.step(lambda _: commands.TearDown(), rules)
            # Collectives cannot be expected to work in a gang that the test has broken.
            is_own = any(cause.is_users_own for cause in verdict.causes)
            if verdict.causes and (is_sound or is_own or verdict.stops_run):
                failure = verdict
        if self.gang and is_sound:
            rules = Rules("shutdown", min(timeout, LEAST_START_TIMEOUT), ends_by_exit=True)
            verdict = self.step(lambda _: commands.Quit(), rules)
            failure = verdict if verdict.outcome == "failed" else None
        self.discard()
        return failure

    def discard(self) -> None:
        gang, self.gang, self.identity = self.gang, None, None
        if gang is not None:
            self._spent_folders.append(gang.folder)
            gang.end()

    def tidy(self) -> None:
        """To be called once the logs of ended gangs have been saved."""
        while self._spent_folders:
            remove_tree(self._spent_folders.pop())

    def release_gpus(self) -> None:
        if self._lease is not None:
            self._lease.release()
            self._lease = None

    def _place(self, spec: GangSpec) -> Placement | None:
        count = self.backends.gpus_needed(spec)
        if self._lease is not None and len(self._lease.devices) != count:
            self.release_gpus()  # Waiting while holding devices could deadlock.
        if count == 0:
            return None
        if self._lease is None:
            self._lease = Lease(self.backends.gpus, count, self._while_waiting(count))
        return Placement(self._lease.devices, spec.size)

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
