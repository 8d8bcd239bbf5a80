"""The ranks are numbered backwards, so disttest cannot tell which calls belong together."""

import pytest
import torch.distributed as dist

REPORT = "ranks 0-1: NotChecked: the default group numbers its ranks otherwise"

pytestmark = pytest.mark.distributed(init=False)


def test_bug(world):
    rank = world.size - 1 - world.rank
    store = f"file://{world.tmp_path}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=world.size)
    dist.barrier()  # BUG


def test_fixed(world):
    rank = world.rank
    store = f"file://{world.tmp_path}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=world.size)
    dist.barrier()
