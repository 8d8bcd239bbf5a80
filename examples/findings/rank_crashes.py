"""One rank reads through a null pointer after its last collective, as native code might."""

import ctypes

import torch.distributed as dist

REPORT = "rank 1: ProcessFailure: SIGSEGV"


def test_bug(world):
    dist.barrier()
    if world.rank == 1:
        ctypes.string_at(None)  # BUG


def test_fixed(world):
    dist.barrier()
    if world.rank == 1:
        ctypes.string_at(b"text")
