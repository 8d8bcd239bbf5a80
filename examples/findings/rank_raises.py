"""One rank raises while the other waits for it."""

import torch.distributed as dist

REPORT = "rank 1: IndexError: list index out of range"
FILES = ["train-0.bin"]


def test_bug(world):
    print(FILES[world.rank])  # BUG
    dist.barrier()


def test_fixed(world):
    print(FILES[world.rank :: world.size])
    dist.barrier()
