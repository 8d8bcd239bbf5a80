"""torch lets this pass, and fills only half of rank 1's tensor."""

import pytest
import torch
import torch.distributed as dist

REPORT = "rank 1: TensorShapeMismatch: element count 8 here, but 4 on ranks 0, 2"

pytestmark = pytest.mark.distributed(world_size=3)


def test_bug(world):
    size = 8 if world.rank == 1 else 4
    dist.broadcast(torch.zeros(size, device=world.device), src=0)  # BUG


def test_fixed(world):
    size = 4
    dist.broadcast(torch.zeros(size, device=world.device), src=0)
