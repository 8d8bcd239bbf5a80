"""Both ranks send first. gloo buffers the messages, and NCCL does not."""

import pytest
import torch
import torch.distributed as dist

REPORT = "ranks 0-1: Deadlock: may hang on NCCL"

pytestmark = pytest.mark.distributed(backend="nccl_sim")


def test_bug(world):
    peer = 1 - world.rank
    works = [dist.isend(torch.ones(2), peer), dist.irecv(torch.empty(2), peer)]  # BUG
    for work in works:
        work.wait()


def test_fixed(world):
    peer = 1 - world.rank
    send = dist.P2POp(dist.isend, torch.ones(2), peer)
    receive = dist.P2POp(dist.irecv, torch.empty(2), peer)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
