"""The ranks are numbered backwards, so disttest cannot tell which calls belong together."""

import pytest
import torch.distributed as dist


@pytest.mark.distributed(init=False)
def test_own_numbering(world):
    store = f"file://{world.tmp_path}/store"
    dist.init_process_group("gloo", store, rank=world.size - 1 - world.rank, world_size=world.size)
    dist.barrier()
