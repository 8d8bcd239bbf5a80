"""One rank forgets to pass the group."""

import torch
import torch.distributed as dist


def test_reduce_in_group(world):
    replicas = dist.new_group()
    dist.all_reduce(torch.ones(4, device=world.device), group=None if world.rank == 1 else replicas)
