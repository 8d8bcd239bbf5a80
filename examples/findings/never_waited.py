"""The handle of an asynchronous call is thrown away."""

import torch
import torch.distributed as dist

REPORT = "ranks 0-1: CollectiveWarning: the test never waited for this all_reduce"


def test_bug():
    dist.all_reduce(torch.ones(1), async_op=True)  # BUG
    dist.barrier()


def test_fixed():
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    dist.barrier()
