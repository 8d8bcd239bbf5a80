"""Starts gangs, and keeps at most one alive."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import monotonic  # By name, or an ordinary test's mock would get the call.
from typing import Protocol

import pytest

from disttest._config import absl_flags
from disttest._config.environment import LOOPBACK
from disttest._config.options import Options
from disttest._diagnosis.verdict import Verdict
from disttest._gang import availability
from disttest._gang.deadlock_detector import Notify
from disttest._gang.gang import Gang, GangSettings, StartedJobs
from disttest._gang.held_store import HeldStore
from disttest._gang.interrupts import Interrupts
from disttest._gang.local_ranks import HostRanks, LocalRanks, RankOrders
from disttest._gang.spec import GangSpec
from disttest._gang.step import StepContext
from disttest._gang.terminal import TerminalQueue
from disttest._gang.zygotes import Zygotes
from disttest._platform import rank_coverage
from disttest._platform.gpu.leases import Lease
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands
from disttest._protocol.places import reported_nodes

_FILE_SYSTEM_PATIENCE = 3.0
# pytest-randomly draws its seed in each process that is given none.
_SHARED_OPTIONS = ("randomly_seed",)


class OtherHosts(Protocol):
    """The rest of a job, under --join-job."""

    places: tuple[int, ...]
    names: tuple[str, ...]

    @property
    def address(self) -> str: ...

    def ranks(self, pool: Pool, orders: RankOrders, folder: Path) -> Sequence[HostRanks]: ...

    def compare_files(self, root: Path, tests: Iterable[Path]) -> None: ...

    def hosts_without(self, folder: Path, seconds: float) -> list[str]: ...

    def loss_beyond(self, nodes: int) -> str | None: ...


CLUSTER = pytest.StashKey[OtherHosts]()


class Pool:
    """The zygotes of a run, and its one live gang."""

    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        interrupts: Interrupts,
        notify_stuck: Notify,
        watch_jobs: Callable[[Path], StartedJobs] | None = None,
    ) -> None:
        """`watch_jobs` takes a name for a folder."""
        share_gpu = False if options.no_share_gpu else options.share_gpu or None
        self.backends = availability.Availability(share_gpu, options.join_job)
        self.cluster = config.stash.get(CLUSTER, None)
        self.gang: Gang | None = None
        self.is_quiet = False
        """Set while gangs only repeat a test whose output has been shown."""
        self.stray_failures: list[Verdict] = []
        """The failed ends of gangs that no test was there to be charged with."""
        self._config = config
        self._options = options
        self._interrupts = interrupts
        self._watch_jobs = watch_jobs
        self.context = StepContext(
            monotonic, self._interruption, TerminalQueue(config), notify_stuck
        )
        self._numbers = itertools.count()
        self._nodes_in_use = 1

    @functools.cached_property
    def zygotes(self) -> Zygotes:
        return Zygotes.of(self._config)

    def new_path(self, kind: str) -> Path:
        """A name in the run's temporary folder that nothing has yet."""
        return self.zygotes.scratch.root / f"{kind}-{next(self._numbers)}"

    def start(self, spec: GangSpec) -> Verdict:
        self.retire()
        cluster = self.cluster if len(spec.layout) > 1 else None
        self._nodes_in_use = len(spec.layout)
        folder, settings = self.new_path("gang"), self._settings(spec, cluster)
        try:
            address = cluster.address if cluster else LOOPBACK
            store = HeldStore(address) if spec.has_rank_variables else None
        except OSError as error:
            raise InfrastructureFailure.of(error, "start the ranks") from None
        orders = self.orders(spec, store)
        own = dataclasses.replace(orders, node=0) if self.cluster and store else orders
        hosts: list[HostRanks] = [self.local_ranks(own, folder, settings.live_output)]
        hosts += cluster.ranks(self, orders, folder) if cluster else ()
        self.gang = Gang(spec, folder, hosts, store, settings)
        return self.gang.start()

    def orders(self, spec: GangSpec, store: HeldStore | None) -> RankOrders:
        return RankOrders(
            spec,
            node=None,
            store=(store.address, store.port) if store else None,
            seed=self._options.seed,
            seed_per_rank=self._options.seed_per_rank is not False,
            absl_flags=self._config.stash.get(absl_flags.GIVEN, ()),
            coverage=rank_coverage.current_options(),
            pytest_options={
                name: value
                for name, value in vars(self._config.option).items()
                if name in _SHARED_OPTIONS
            },
        )

    def local_ranks(self, orders: RankOrders, folder: Path, live_output: bool) -> LocalRanks:
        spec = orders.spec
        zygotes = self.zygotes.for_ranks(self._options, spec.members)
        lease = self._lease(spec._replace(size=orders.gpu_users, nodes=1, hosts=()))
        return LocalRanks(orders, folder, self.zygotes, zygotes, lease, live_output)

    def new_test_folder(self) -> Path:
        """The name of a test's `world.tmp_path`."""
        path = self.new_path("test")
        return self._shared_folder / path.name if self._options.shared_dir else path

    def remove_test_folder(self, folder: Path) -> None:
        for each in (folder, self.zygotes.scratch.root / commands.nodes_folder_name(folder)):
            if each.exists():
                remove_tree(each)

    def end(self, is_hurried: bool = False) -> Verdict | None:
        """Ends the live gang, and returns the verdict if that fails."""
        gang, self.gang = self.gang, None
        return gang.end(is_hurried) if gang else None

    def retire(self) -> None:
        """Ends a gang that is alive although its last test has been reported."""
        if failure := self.end():
            self.stray_failures.append(failure)

    @property
    def has_live_output(self) -> bool:
        is_uncaptured = self._config.getoption("capture", "fd") in ("no", "tee-sys")
        return is_uncaptured or bool(self._config.getoption("setupshow", False))

    def _settings(self, spec: GangSpec, cluster: OtherHosts | None) -> GangSettings:
        options = self._options
        watch = self._watch_jobs if spec.single_process and not options.no_diagnosis else None
        return GangSettings(
            self.context,
            options.case_timeout,
            not options.no_diagnosis,
            self.has_live_output and not self.is_quiet,
            nodes=reported_nodes(spec.layout, cluster.names if cluster else ()),
            unshared=self._unshared if cluster else None,
            replaces_backend=bool(options.program and options.backends),
            jobs=watch(self.new_path("jobs")) if watch else None,
        )

    @functools.cached_property
    def _shared_folder(self) -> Path:
        if (given := self._options.shared_dir) is None:
            return self.zygotes.scratch.root
        try:
            folder = Path(tempfile.mkdtemp(prefix="disttest-", dir=given))
        except OSError as error:
            raise InfrastructureFailure(
                f"cannot make a folder in {given}: {error.strerror}. Give --shared-dir a writable "
                "folder that all hosts share",
                "job",
            ) from None
        self._config.add_cleanup(lambda: remove_tree(folder))
        return folder

    @functools.cached_property
    def _unshared(self) -> str | None:
        given = self._options.shared_dir
        patience = _FILE_SYSTEM_PATIENCE if given else 0
        if not (
            hosts := self.cluster and self.cluster.hosts_without(self._shared_folder, patience)
        ):
            return None
        why = f"{hosts[0]} does not see {given}" if given else "no --shared-dir was given"
        return (
            f"world.tmp_path needs a folder that all hosts share, but {why}. Give --shared-dir "
            "one that every host has at the same path, or use world.node_tmp_path"
        )

    def _interruption(self) -> str | None:
        """The loss of a host that the gang is on is the gang's own to report."""
        lost = self.cluster.loss_beyond(self._nodes_in_use) if self.cluster else None
        return self._interrupts.reason or lost

    def stop_if_interrupted(self, awaited: str) -> None:
        if self._interrupts.reason is not None:
            raise KeyboardInterrupt(f"{self._interrupts.reason} while waiting for {awaited}")

    def _lease(self, spec: GangSpec) -> Lease | None:
        count = self.backends.gpus_needed(spec)
        if count and (obstacle := self.backends.obstacle(spec)):
            raise InfrastructureFailure(obstacle.message, "gpu")
        return Lease(self.backends.gpus, count, self._while_waiting(count)) if count else None

    def _while_waiting(self, count: int) -> Callable[[], None]:
        calls = itertools.count()

        def waiting() -> None:
            self.stop_if_interrupted("GPUs")
            if next(calls) == 0:
                total = len(self.backends.gpus)
                text = f"\ndisttest: waiting for {count} of {total} GPUs, which other runs hold"
                print(text, file=sys.stderr, flush=True)

        return waiting
