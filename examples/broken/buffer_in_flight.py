"""The sum is used before the call that computes it has been waited for."""

import torch
import torch.distributed as dist


def test_average_gradient(world):
    gradient = torch.ones(8, device=world.device)
    work = dist.all_reduce(gradient, async_op=True)
    gradient /= world.size
    work.wait()
