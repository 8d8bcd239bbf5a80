"""A rank polls for a file that nobody writes. It might yet go on, so this takes the timeout."""

import time

import pytest
import torch.distributed as dist

REPORT = "rank 1: OperationTimeout: "


@pytest.mark.distributed(timeout=2)
def test_bug(world):
    ready = world.tmp_path / "ready"
    while world.rank == 1 and not ready.exists():
        time.sleep(0.1)  # BUG
    dist.barrier()


def test_fixed(world):
    ready = world.tmp_path / "ready"
    if world.rank == 0:
        ready.touch()
    while world.rank == 1 and not ready.exists():
        time.sleep(0.1)
    dist.barrier()
