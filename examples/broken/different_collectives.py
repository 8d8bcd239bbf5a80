"""Only one rank takes the branch with the broadcast."""

import torch
import torch.distributed as dist


def test_share_step(world):
    step = torch.zeros(1, device=world.device)
    if world.rank == 1:
        dist.broadcast(step, src=1)
    dist.barrier()
