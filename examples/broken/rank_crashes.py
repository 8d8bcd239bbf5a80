"""One rank segfaults after its last collective."""

import ctypes

import torch.distributed as dist


def test_native_extension(world):
    dist.barrier()
    if world.rank == 1:
        ctypes.string_at(0)
