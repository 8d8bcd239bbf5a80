"""Moves a model's first weights by about their round-off, to see what that does to the training."""

from __future__ import annotations

from collections.abc import Iterable

import numpy
import torch

from disttest._frozen import frozen
from disttest._platform import tensors
from disttest._record.pieces import epsilon_of
from disttest._torch import training

# Times epsilon, this rounds to one unit in the last place for every mantissa.
_ONE_UNIT = 0.74


@frozen
class Perturbation:
    """How to move each weight."""

    seed: int
    """Decides the directions. Its negative gives the opposite ones."""
    epsilon: float
    """That of the dtype in which the model computes, which may be coarser than its weights'."""


class Perturber:
    """Moves each parameter once, and again if the program has since replaced its values."""

    def __init__(self, perturbation: Perturbation) -> None:
        self._perturbation = perturbation
        self._moved: set[tuple[int, int]] = set()

    @training.unobserved()
    def move(self, parameters: Iterable[torch.Tensor]) -> None:
        for part in (part for each in parameters for part in tensors.plain_parts(each)):
            if part.is_floating_point() and part.numel() and _key(part) not in self._moved:
                self._move(part.data)  # Autograd may have saved it, and must not see a change.
                self._moved.add(_key(part))

    def _move(self, weights: torch.Tensor) -> None:
        seed, count = self._perturbation.seed, weights.numel()
        # Tensors of one size move alike, so that copies stay equal.
        noise = numpy.random.default_rng([abs(seed), count]).bytes(-(-count // 8))
        bits = numpy.unpackbits(numpy.frombuffer(noise, numpy.uint8), count=count)
        signs = torch.from_numpy(bits).view(weights.shape).to(weights).mul_(2).sub_(1)
        size = _ONE_UNIT * max(self._perturbation.epsilon, epsilon_of(weights.dtype))
        weights.add_(signs.mul_(weights), alpha=size if seed > 0 else -size)


def _key(part: torch.Tensor) -> tuple[int, int]:
    """By its values, since FSDP2 and `Module.to` give the same ones another tensor."""
    return part.numel(), int(tensors.checksum([part]))
