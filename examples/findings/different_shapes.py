"""One rank's matrix is the other way round, so unrelated elements are added."""

import torch
import torch.distributed as dist

REPORT = "rank 1: CollectiveWarning: all_reduce has one element count in several shapes"


def test_bug(world):
    dist.all_reduce(torch.ones(2, 3) if world.rank else torch.ones(3, 2))  # BUG


def test_fixed():
    dist.all_reduce(torch.ones(2, 3))
