"""A rank that might yet go on is no deadlock, so this takes the timeout."""

import time

import pytest
import torch.distributed as dist


@pytest.mark.distributed(timeout=2)
def test_wait_for_file(world):
    while world.rank == 1 and not (world.tmp_path / "never").exists():
        time.sleep(0.1)
    dist.barrier()
