"""The events of a rank's training, as the methods of a listener."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from disttest._observer.interceptors import Invocation
from disttest._platform import frames
from disttest._protocol.events import BlindSpot, Observation
from disttest._trace.calls import Site

NO_GRAPHS = "Turn CUDA graphs off for this test"


class Forward(NamedTuple):
    """The start of a forward pass of a DDP wrapper, or of a root of FSDP."""

    model: torch.nn.Module
    inputs: object
    site: Site | None
    has_grad: bool
    syncs: bool
    """It has grad, and is not under DDP's `no_sync`."""
    members: tuple[int, ...]
    """The ranks of the group of DDP or FSDP1. Empty for FSDP2, whose calls name their module."""


class Listener:
    """The base of what follows the training of one test. It must keep none of its objects alive.

    It reads tensors only inside `training.unobserved`.
    """

    observation = Observation.REPLICAS
    """What counts as not observed if the listener fails."""
    blind_spot: BlindSpot | None = None
    """What it could not follow, though it has not failed. It is read after `end`."""

    def before_wrapping(self, module: torch.nn.Module) -> None:
        """DDP is about to get the module."""

    def wrapped(self, wrapper: DistributedDataParallel) -> None:
        """DDP has been constructed."""

    def made_optimizer(self, optimizer: Optimizer) -> None:
        """Its base class has been constructed."""

    def freed(self, holder: DistributedDataParallel | Optimizer, by_collector: bool) -> None:
        """The last reference to it has gone."""

    def sampled(self, iterator: Any, index: object) -> None:
        """A DataLoader's iterator has got a batch's indices, which workers do ahead."""

    def drew(self, iterator: Any, batch: object, site: Site | None) -> None:
        """A DataLoader's iterator has given a batch."""

    def exhausted(self, iterator: Any) -> None:
        """It has no more."""

    def forward(self, forward: Forward) -> None:
        """A model is called."""

    def called(self, invocation: Invocation) -> None:
        """A collective, a send or a receive is about to be issued."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """A step begins. It may hold another optimizer's, and a closure the forward pass."""

    def stepped(self, optimizer: Optimizer, site: Site | None) -> None:
        """It has ended."""

    def captured(self) -> None:
        """A forward pass or a step went into a CUDA graph, whose replays cannot be seen."""

    def end(self) -> None:
        """The test is over."""


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def current_site() -> Site | None:
    """The user's line. It names a framework in between, but not torch's hooked function."""
    site = frames.site_of(sys._getframe())
    return site._replace(via="") if site and site.via.startswith("torch's ") else site
