"""A column is broadcast in place, and gloo ignores its strides."""

import torch
import torch.distributed as dist

REPORT = "ranks 0-1: InvalidArgument: the layout makes broadcast move the wrong elements"


def test_bug():
    table = torch.rand(4, 4)
    dist.broadcast(table[:, 0], src=0)  # BUG


def test_fixed():
    table = torch.rand(4, 4)
    column = table[:, 0].contiguous()
    dist.broadcast(column, src=0)
    table[:, 0] = column
