"""In a ring, every rank receives before it sends."""

import torch
import torch.distributed as dist


def test_ring(world):
    dist.recv(torch.empty(4, device=world.device), src=(world.rank - 1) % world.size)
    dist.send(torch.ones(4, device=world.device), dst=(world.rank + 1) % world.size)
