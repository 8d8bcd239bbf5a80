"""Only one rank takes the branch with the broadcast."""

import pytest
import torch
import torch.distributed as dist

REPORT = "rank 1: Deadlock: "

pytestmark = pytest.mark.distributed(world_size=3)


def test_bug(world):
    step = torch.zeros(1, device=world.device)
    if world.rank == 1:
        dist.broadcast(step, src=1)  # BUG
    dist.barrier()


def test_fixed(world):
    step = torch.zeros(1, device=world.device)
    dist.broadcast(step, src=1)
    dist.barrier()
