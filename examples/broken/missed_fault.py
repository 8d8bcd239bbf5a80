"""The test ends before its fault is due, and so proves nothing."""

import torch.distributed as dist

from disttest import faults


def test_survives_a_death(world):
    faults.kill(rank=1, at_collective=5)
    dist.barrier()
