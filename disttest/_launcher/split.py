"""Splits the launcher's pytest into the controller and the zygote."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

import pytest

from disttest._config import hash_seeds
from disttest._config.bazel import BazelEnvironment
from disttest._controller.import_relay import ImportRelay
from disttest._gang.interrupts import INTERRUPTS, Interrupts
from disttest._gang.zygotes import Zygotes
from disttest._launcher import closed_output
from disttest._launcher.bazel_coverage import BazelCoverage
from disttest._launcher.bazel_protocol import BazelProtocol
from disttest._platform import processes
from disttest._platform.scratch import Scratch
from disttest._protocol.channel import Channel
from disttest._protocol.imports import ImportPlan
from disttest._rank.startup import RankStartup
from disttest._zygote import server
from disttest._zygote.client import Zygote
from disttest._zygote.fork_point import ForkPoint


def run_pytest(
    args: list[str],
    scratch: Scratch,
    others: Mapping[int | None, Zygote],
    bazel: BazelEnvironment,
    started: float,
) -> int:
    """`others` are the zygotes that are starting already, by their hash seeds."""

    def split(config: pytest.Config) -> RankStartup | None:
        zygotes = start_zygotes(config, scratch, others)
        if isinstance(zygotes, RankStartup):
            return zygotes
        become_controller(config, Zygotes(config, scratch, zygotes, ImportPlan()), bazel, started)
        return None

    return ForkPoint(split).run_pytest(args)


def start_zygotes(
    config: pytest.Config, scratch: Scratch, others: Mapping[int | None, Zygote]
) -> dict[int | None, Zygote] | RankStartup:
    """Forks the one that has this process's hash seed. Returns a RankStartup in each rank."""
    channel, far = Channel.pair()
    processes.flush_output()
    if (pid := os.fork()) == 0:
        channel.close()
        for zygote in others.values():
            zygote.leave()
        return server.serve(Channel(far), scratch)
    os.close(far)
    # For the children of the ranks, should a zygote itself be killed.
    processes.adopt_orphans()
    config.add_cleanup(processes.end_descendants)
    return {hash_seeds.own: Zygote(pid, channel, lambda: os.waitpid(pid, 0)), **others}


def become_controller(
    config: pytest.Config, zygotes: Zygotes, bazel: BazelEnvironment, started: float
) -> ImportRelay:
    config.stash[INTERRUPTS] = interrupts = _interrupts(bazel, started)
    closed_output.survive(lambda: interrupts.request("the run's output was closed"))
    config.pluginmanager.register(BazelProtocol(bazel))
    if bazel.coverage_dir is not None:
        config.pluginmanager.register(BazelCoverage(bazel, zygotes.scratch.root))
    config.pluginmanager.register(relay := ImportRelay(config, zygotes))
    return relay


def _interrupts(bazel: BazelEnvironment, started: float) -> Interrupts:
    interrupts = Interrupts()
    interrupts.install()
    # `bazel run` states a timeout too, but does not enforce it.
    if bazel.timeout and bazel.workspace_dir is None:
        # Enough to take the stacks and write the XML, and for what Bazel counted before we began.
        margin = min(15.0, max(5.0, bazel.timeout * 0.15), bazel.timeout / 2)
        remaining = started + bazel.timeout - margin - time.monotonic()
        interrupts.stop_after(remaining, f"Bazel's timeout of {bazel.timeout} s drew near")
    return interrupts
