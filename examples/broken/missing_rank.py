"""One rank has fewer batches, and finishes while the others wait."""

import torch
import torch.distributed as dist


def test_average_loss(world):
    batches = 2 if world.rank == 1 else 3
    for _ in range(batches):
        dist.all_reduce(torch.ones(8, device=world.device))
