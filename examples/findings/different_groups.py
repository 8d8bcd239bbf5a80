"""One rank forgets to pass the group."""

import pytest
import torch
import torch.distributed as dist

REPORT = "rank 1: Deadlock: "

pytestmark = pytest.mark.distributed(world_size=3)


def test_bug(world):
    replicas, loss = dist.new_group(), torch.ones(4, device=world.device)
    dist.all_reduce(loss, group=None if world.rank == 1 else replicas)  # BUG


def test_fixed(world):
    replicas, loss = dist.new_group(), torch.ones(4, device=world.device)
    dist.all_reduce(loss, group=replicas)
