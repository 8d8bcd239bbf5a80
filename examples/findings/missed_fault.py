"""The test ends before its fault is due, and so proves nothing."""

import torch.distributed as dist

from disttest import faults

REPORT = "rank 1: MissedFault: the rank never came to collective 5"


def test_bug():
    faults.delay(1, 0.01, at_collective=5)  # BUG
    dist.barrier()


def test_fixed():
    faults.delay(1, 0.01, at_collective=1)
    dist.barrier()
