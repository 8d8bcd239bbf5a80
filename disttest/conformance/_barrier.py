"""A barrier holds every member until the last arrives, and gives up at the group's timeout."""

from __future__ import annotations

import datetime
import time

import torch
import torch.distributed as dist

from disttest import _backends
from disttest.conformance._case import ConformanceCase, GroupView, Scope

_DELAY_SECONDS = 0.3
_TIMEOUT_SLACK_SECONDS = 0.1
_GAVE_UP = "(?i)timed out|timeout|closed|failed to pass monitoredBarrier"


def _barrier_waits(case: ConformanceCase, group: GroupView) -> None:
    # NCCL must be told the device, or it guesses one from the rank.
    device_ids = [group.device.index] if _backends.named(case.transport).on_stream else None
    # The first call may take seconds to connect, which would outlast the first delay.
    dist.all_reduce(torch.zeros(1, device=group.device), group=group.handle)
    group.wait_for_device()
    for late in group.members:
        if group.rank == late:
            time.sleep(_DELAY_SECONDS)
            case.announce(f"{late} enters")
        dist.barrier(group.handle, device_ids=device_ids)
        case.assertTrue(
            case.has_happened(f"{late} enters"), f"left the barrier before rank {late} entered it"
        )


class TestBarrier(ConformanceCase):
    """The cases for barriers and their timeouts."""

    def _require_gloo(self) -> None:
        if dist.get_backend() != "gloo":
            self.skipTest(f"only gloo is known to raise at a timeout, not {self.world.backend}")

    def _check_lone_barrier_times_out(self, group: GroupView, timeout: datetime.timedelta) -> None:
        # A member that is still connecting must not see the caller give up.
        self.sync()
        if self.rank == group.members[0]:
            start = time.monotonic()
            with self.assertRaisesRegex(RuntimeError, _GAVE_UP):
                dist.barrier(group.handle)
            self.assertGreaterEqual(
                time.monotonic() - start,
                timeout.total_seconds() - _TIMEOUT_SLACK_SECONDS,
                "the barrier gave up before the group's timeout",
            )
        self.release(group)

    def _check_timeout_of_new_group(self, scope: Scope, seconds: int) -> None:
        self._require_gloo()
        timeout = datetime.timedelta(seconds=seconds)
        self._check_lone_barrier_times_out(self.make_group(scope, timeout), timeout)

    def test_barrier_timeout_global(self) -> None:
        self._require_gloo()
        timeout = datetime.timedelta(seconds=1)
        world = self.world
        group = self.make_group(Scope.WORLD)
        dist.destroy_process_group()
        self.sync()
        store = self.side_store("rendezvous")
        dist.init_process_group(
            "gloo", store=store, rank=world.rank, world_size=world.size, timeout=timeout
        )
        self._check_lone_barrier_times_out(group, timeout)

    def test_barrier_timeout_group(self) -> None:
        self._check_timeout_of_new_group(Scope.SUB, seconds=5)

    def test_barrier_timeout_full_group(self) -> None:
        self._check_timeout_of_new_group(Scope.FULL, seconds=1)

    def test_barrier(self) -> None:
        self.check(Scope.WORLD, _barrier_waits)

    def test_barrier_group(self) -> None:
        self.check(Scope.SUB, _barrier_waits)

    def test_barrier_full_group(self) -> None:
        self.check(Scope.FULL, _barrier_waits)

    def test_barrier_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, _barrier_waits)

    def test_barrier_group_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.SUB, _barrier_waits)

    def test_barrier_full_group_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.FULL, _barrier_waits)
