"""A message is sent that no rank receives."""

import torch
import torch.distributed as dist

REPORT = "rank 0: UnfinishedWork: rank 1 never matched its"


def test_bug(world):
    x = torch.ones(1, device=world.device)
    if world.rank == 0:
        dist.isend(x, 1)  # BUG


def test_fixed(world):
    x = torch.ones(1, device=world.device)
    if world.rank == 0:
        dist.isend(x, 1).wait()
    else:
        dist.recv(x, 0)
