"""Two ranks cannot share five samples evenly, so the sampler gives one of them twice."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

REPORT = "ranks 0-1: CollectiveWarning: this evaluation counts the sampler's padding"
ERRORS = torch.tensor([9.0, 1.0, 2.0, 1.0, 2.0])


def mean_error(sampler):
    totals = torch.zeros(2)
    for batch in DataLoader(ERRORS, batch_size=2, sampler=sampler):  # BUG
        totals += torch.tensor([batch.sum(), len(batch)])
    dist.all_reduce(totals)
    return totals[0] / totals[1]


def test_bug():
    assert mean_error(DistributedSampler(ERRORS, shuffle=False)) > 0


def test_fixed(world):
    assert mean_error(range(world.rank, len(ERRORS), world.size)) == ERRORS.mean()
