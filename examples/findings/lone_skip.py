"""The condition of a skip differs between ranks."""

import pytest
import torch.distributed as dist

REPORT = "rank 1: PartialSkip: skipped (too few files), but rank 0 did not"
FILES = ["train-0.bin"]


def test_bug(world):
    if world.rank >= len(FILES):
        pytest.skip("too few files")  # BUG
    dist.barrier()


def test_fixed(world):
    if not FILES:
        pytest.skip("too few files")
    dist.barrier()
