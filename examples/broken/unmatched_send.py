"""Nobody receives this, so the next test might."""

import torch
import torch.distributed as dist


def test_notify(world):
    if world.rank == 1:
        dist.isend(torch.ones(1, device=world.device), dst=0)
