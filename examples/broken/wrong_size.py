"""torch lets this pass, and leaves half of rank 1's tensor as it was."""

import torch
import torch.distributed as dist


def test_share_weights(world):
    weights = torch.zeros(8 if world.rank == 1 else 4)
    dist.broadcast(weights, src=0)
