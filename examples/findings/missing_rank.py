"""One rank has fewer batches, and finishes while the others wait."""

import torch
import torch.distributed as dist

REPORT = "rank 1: Deadlock: finished, with rank 0 waiting in all_reduce(SUM)"


def test_bug(world):
    batches = torch.tensor(2 if world.rank == 1 else 3, device=world.device)
    for _ in range(batches):
        dist.all_reduce(torch.ones(8, device=world.device))  # BUG


def test_fixed(world):
    batches = torch.tensor(2 if world.rank == 1 else 3, device=world.device)
    dist.all_reduce(batches, dist.ReduceOp.MIN)
    for _ in range(batches):
        dist.all_reduce(torch.ones(8, device=world.device))
