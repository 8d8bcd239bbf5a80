"""What a rank writes to its file of a record, one pickle after another."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from disttest._platform.shards import Array
from disttest._record.sketch import Sketch
from disttest._trace.calls import Site


class Piece(NamedTuple):
    """What one rank has of a tensor."""

    values: Sketch
    peers: tuple[int, ...]
    """For a DTensor, the ranks whose pieces add up to it. Empty for a plain tensor."""
    checksum: int
    """Of this rank's own bits."""
    epsilon: float
    """That of its dtype. 0 for integers."""


class Output(NamedTuple):
    """A module's outputs, in a form that does not depend on how the batch is split or ordered."""

    rows: int
    sums: Array
    """For each feature, the sum of the values and that of their magnitudes."""


@dataclasses.dataclass
class RankStep:
    """One training step of one rank. Parameters have the names that they have without wrappers."""

    number: int
    """From 0. Each optimizer writes an entry, and those of one step have the same number."""
    site: Site | None
    weights: dict[str, Piece] = dataclasses.field(default_factory=dict)
    """Before the step: what the optimizers hold, and the parameters of the modules called."""
    gradients: dict[str, Piece] = dataclasses.field(default_factory=dict)
    """As the optimizer gets them."""
    stepped: dict[str, Piece] = dataclasses.field(default_factory=dict)
    """The optimizers' weights after the step."""
    settings: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """For each parameter, the numbers in its group, such as `lr` and `betas[0]`."""
    state: dict[str, Piece] = dataclasses.field(default_factory=dict)
    """The optimizer's, before the step, under names such as `exp_avg of head.weight`."""
    scale: float | None = None
    """The factor between the gradients that backward left and these, if one fits most of them."""
    used: set[str] = dataclasses.field(default_factory=set)
    """The parameters that have a gradient, or whose module was called."""
    batch: dict[tuple[str, tuple[int, ...]], list[int]] = dataclasses.field(default_factory=dict)
    """By dtype and shape, a checksum of each sample that the model was given."""
    outputs: dict[str, Output] = dataclasses.field(default_factory=dict)
    """By module, in the order in which they first returned."""
    generators: dict[str, int] = dataclasses.field(default_factory=dict)
    """A checksum of each random generator, at the step's first forward pass."""

    def add(self, later: RankStep) -> None:
        """Takes in the entry of another optimizer."""
        self.weights = later.weights | self.weights
        self.gradients |= later.gradients
        self.stepped |= later.stepped
        self.settings |= later.settings
        self.state |= later.state
        self.used |= later.used


class Tracked(NamedTuple):
    """One value that `disttest.track` was given."""

    name: str
    steps: int
    """How many this rank had taken."""
    site: Site | None
    piece: Piece


class Draw(NamedTuple):
    """The first module that drew random numbers."""

    module: str
    site: Site | None


class Problem(NamedTuple):
    """Why the record is of no use."""

    reason: str
    remedy: str
    site: Site | None = None


class Buffer(NamedTuple):
    """A buffer at the end of a training."""

    first_checksum: int
    """From before its module's first call."""
    piece: Piece


class LastValues(NamedTuple):
    """The plain tensors of the last step's modules and optimizers, as the training left them."""

    weights: dict[str, Piece]
    buffers: dict[str, Buffer]


class End(NamedTuple):
    """The last entry."""

    epsilon: float
    """That of the coarsest dtype in which the model computed. 0 if no model was seen."""
    has_backward: bool
    has_optimizer: bool
    has_overflow: bool
    """Whether a backward pass left a gradient that is not finite."""
    last: LastValues
