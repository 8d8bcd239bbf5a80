"""The ranks reduce with different operators."""

import torch
import torch.distributed as dist

REPORT = "InvalidArgument: mismatched all_reduce: reduce op"


def test_bug(world):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)  # BUG


def test_fixed():
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX)
