"""The ranks reduce with different operators. torch lets that pass, with a wrong result."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

REPORT = "rank 1: InvalidArgument: mismatched all_reduce: reduce op"

pytestmark = pytest.mark.distributed(world_size=3)


def test_bug(world):
    op = ReduceOp.MAX if world.rank == 1 else ReduceOp.SUM
    dist.all_reduce(torch.ones(4, device=world.device), op)  # BUG


def test_fixed(world):
    op = ReduceOp.SUM
    dist.all_reduce(torch.ones(4, device=world.device), op)
