"""The condition of a skip differs between ranks."""

import pytest
import torch.distributed as dist


def test_needs_data(world):
    if world.rank == 1:
        pytest.skip("no data on this rank")
    dist.barrier()
