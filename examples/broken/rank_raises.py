"""One rank raises while the others wait for it."""

import torch.distributed as dist

SHARDS = {0: "train-0.bin", 2: "train-2.bin", 3: "train-3.bin"}


def test_load_shard(world):
    assert SHARDS[world.rank].endswith(".bin")
    dist.barrier()
