"""Only the member of a new group calls new_group. Every rank must."""

import torch.distributed as dist

REPORT = "rank 1: CollectiveWarning: did not call this new_group"


def test_bug(world):
    if world.rank == 0:
        dist.new_group([0])  # BUG


def test_fixed():
    dist.new_group([0])
