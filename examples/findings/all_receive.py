"""In a ring, every rank receives before it sends."""

import pytest
import torch
import torch.distributed as dist

REPORT = "ranks 0-2: Deadlock: "

pytestmark = pytest.mark.distributed(world_size=3)


def test_bug(world):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    dist.recv(torch.empty(4, device=world.device), before)  # BUG
    dist.send(torch.ones(4, device=world.device), after)


def test_fixed(world):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    receive = dist.P2POp(dist.irecv, torch.empty(4, device=world.device), before)
    send = dist.P2POp(dist.isend, torch.ones(4, device=world.device), after)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
