"""One rank's loss is added to another's count."""

import torch
import torch.distributed as dist

REPORT = "rank 1: CollectiveWarning: all_reduce pairs up calls from different lines"


def test_bug(world):
    loss, count = torch.ones(1), torch.ones(1)
    if world.rank == 0:
        dist.all_reduce(loss)
    else:
        dist.all_reduce(count)  # BUG


def test_fixed():
    loss, count = torch.ones(1), torch.ones(1)
    dist.all_reduce(loss)
    dist.all_reduce(count)
