"""torch lets this pass, with a result that is neither the sum nor the maximum."""

import torch
import torch.distributed as dist


def test_total(world):
    op = dist.ReduceOp.MAX if world.rank == 1 else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(4, device=world.device), op)
