"""Splits the launcher's pytest into the controller and the zygote."""

from __future__ import annotations

import os
import time

import pytest

from disttest._config.bazel import BazelEnvironment
from disttest._controller import import_relay
from disttest._gang.interrupts import INTERRUPTS, Interrupts
from disttest._launcher import closed_output
from disttest._launcher.bazel_coverage import BazelCoverage
from disttest._launcher.bazel_protocol import BazelProtocol
from disttest._platform import processes
from disttest._platform.scratch import Scratch
from disttest._protocol.channel import Channel
from disttest._rank.startup import RankStartup
from disttest._zygote import server
from disttest._zygote.client import ZYGOTE, Zygote
from disttest._zygote.fork_point import ForkPoint


def run_pytest(args: list[str], bazel: BazelEnvironment, started: float) -> int:
    scratch = Scratch.create()
    try:
        return ForkPoint(lambda config: split(config, scratch, bazel, started)).run_pytest(args)
    finally:
        scratch.remove()


def split(
    config: pytest.Config, scratch: Scratch, bazel: BazelEnvironment, started: float
) -> RankStartup | None:
    """Returns None in the controller, and a RankStartup in each rank."""
    import_relay.note_test_paths(config)
    channel, far = Channel.pair()
    processes.flush_output()
    if (pid := os.fork()) == 0:
        channel.close()
        return server.serve(Channel(far), scratch)
    os.close(far)
    # For the children of the ranks, should the zygote itself be killed.
    processes.adopt_orphans()
    config.add_cleanup(processes.end_descendants)
    config.stash[ZYGOTE] = zygote = Zygote(pid, channel, scratch, lambda: os.waitpid(pid, 0))
    config.add_cleanup(zygote.close)
    config.stash[INTERRUPTS] = interrupts = _interrupts(bazel, started)
    closed_output.survive(lambda: interrupts.request("the run's output was closed"))
    config.pluginmanager.register(BazelProtocol(bazel))
    if bazel.coverage_dir is not None:
        config.pluginmanager.register(BazelCoverage(bazel, scratch.root))
    if not getattr(config.known_args_namespace, "collectonly", False):
        config.pluginmanager.register(import_relay.ImportRelay(config, zygote))
    return None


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
