"""A message is sent that no rank receives."""

import torch
import torch.distributed as dist

REPORT = "UnfinishedWork: rank 1 never matched its"


def test_bug(world):
    if world.rank == 0:
        dist.isend(torch.ones(1), 1)  # BUG


def test_fixed(world):
    if world.rank == 0:
        dist.isend(torch.ones(1), 1).wait()
    else:
        dist.recv(torch.empty(1), 0)
