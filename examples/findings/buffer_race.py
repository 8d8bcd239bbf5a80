"""A tensor is used before the call that fills it has been waited for."""

import torch
import torch.distributed as dist

REPORT = "ranks 0-1: BufferRace: `div_` writes the output of the all_reduce"


def test_bug(world):
    gradient = torch.ones(8, device=world.device)
    work = dist.all_reduce(gradient, async_op=True)
    gradient /= world.size  # BUG
    work.wait()


def test_fixed(world):
    gradient = torch.ones(8, device=world.device)
    work = dist.all_reduce(gradient, async_op=True)
    work.wait()
    gradient /= world.size
