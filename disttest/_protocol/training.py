"""What a rank tells the controller of its training. None of it grows with the number of steps."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import NamedTuple

from disttest._frozen import frozen
from disttest._protocol.events import Observed
from disttest._trace.calls import Site


class Change(enum.Enum):
    """How a model's weights came to a state."""

    INITIAL = enum.auto()
    STEP = enum.auto()
    STEP_UNDER_NO_SYNC = enum.auto()
    STEP_PAST_DDP = enum.auto()
    """No forward pass had gone through the wrapper since the optimizer's last step."""
    OUTSIDE_STEP = enum.auto()
    AFTER_LAST_USE = enum.auto()
    """Outside a step, and no forward pass through the wrapper has followed."""


class Weights(NamedTuple):
    """One state of all the replicated weights of a model."""

    checksum: int
    step: int
    """The steps that the rank had taken when it first saw the state."""
    until: int
    """And when it last did."""
    forwards: int
    """The forward passes with averaged gradients before it."""
    change: Change
    site: Site | None
    rates: tuple[float, ...]
    """The learning rates of the last step."""


class Replica(NamedTuple):
    """The final value of one replicated parameter."""

    digest: bytes
    is_trained: bool
    is_averaged: bool
    """False if it required no gradient, or was not there, when DDP wrapped the model."""


@frozen
class ModelEnded(Observed):
    """A model's replicas, when it was dropped or the test ended."""

    key: Hashable
    """The same on all members."""
    members: tuple[int, ...]
    replicas: dict[str, Replica]
    history: tuple[Weights, ...]
    """In order, up to the final state. Of a long run, only a sample that all ranks take alike."""
    steps: int
    forwards: int
    position: int
    """The length of the rank's journal."""
    is_ddp: bool
    is_averaged_by_hand: bool
    beside: Hashable
    """The key of a DDP model, if these are the other parameters of its optimizer."""
    has_own_hook: bool
    """A comm hook of the user's decides what becomes of the gradients."""
    was_collected: bool
    """The garbage collector freed it, and so at no particular line."""
    bypass: Site | None
    """The line of a forward pass that did not go through DDP."""
    may_be_sent: bool
    """The calls since the last step could have carried the weights."""


@frozen
class Fed(Observed):
    """The first batches of one pass over a DataLoader, and what the model got of them."""

    site: Site | None
    members: tuple[int, ...]
    """The ranks with which this one averaged its gradients."""
    partners: frozenset[int]
    """Those with which it split the work on one batch."""
    count: int
    batches: bytes
    inputs: bytes | None
    """None if the model got fewer than two."""
    is_whole: bool
    """The model got tensors of the batches' size, and so no slice of them."""
    copies: int
    """The workers that each gave every batch, or 1."""


class Order(NamedTuple):
    """What decides the order of the samples that ranks split among them."""

    seed: int | None
    """With the epoch added, as torch does. None if it does not shuffle."""
    subset: bytes
    """A digest of the first indices of each Subset that the data set is."""
    share: int | None
    """The number of a DistributedSampler's share, if that is what is split again."""


@frozen
class Share(Observed):
    """A rank's part of a pass, trained on with averaged gradients."""

    site: Site | None
    samples: int
    """Those of the whole data set, if this is a share of a Subset."""
    count: int
    number: int
    """Among the `count` shares."""
    epoch: int
    order: Order
    first: tuple[bytes, ...]
    """Digests of the data set's first samples."""


@frozen
class Taken(Observed):
    """The samples of such a pass, if the program itself chose them."""

    site: Site | None
    basis: bytes
    """A digest of the data set, if `samples` has indices into it. Otherwise those are digests."""
    samples: tuple[Hashable, ...]
    """Empty if they are not all known."""
    others: int
    """How many more the data set has."""


@frozen
class RepeatedShuffle(Observed):
    """A pass over a sampler that shuffles by the epoch, in the order of the pass before."""

    site: Site | None
    sampler: str
    epoch: int


@frozen
class CountedPadding(Observed):
    """A reduction of what came of a pass that was not trained on, and whose sampler pads."""

    site: Site | None
    samples: int
    padding: int
    operation: str
    reduced_at: Site | None


@frozen
class NoBackward(Observed):
    """A batch or a forward pass that the rank left behind without a backward pass."""

    what: str
    site: Site | None
    number: int
    """Counted among those of its kind."""
    backward_passes: int
    """Those before it."""
