"""On two or three ranks torch lets this pass, and fills only half of rank 1's tensor."""

import torch
import torch.distributed as dist


def test_share_weights(world):
    weights = torch.zeros(8 if world.rank == 1 else 4, device=world.device)
    dist.broadcast(weights, src=0)
