"""Messages are told apart by their tags, which NCCL ignores."""

import pytest
import torch
import torch.distributed as dist

REPORT = "rank 1: InvalidArgument: NCCL ignores tags"

pytestmark = pytest.mark.distributed(backend="nccl_sim")


def exchange(rank, order):
    if rank == 0:
        works = [dist.isend(torch.ones(2), 1, tag=tag) for tag in (1, 2)]
    else:
        works = [dist.irecv(torch.empty(2), 0, tag=tag) for tag in order]  # BUG
    for work in works:
        work.wait()


def test_bug(world):
    exchange(world.rank, order=(2, 1))


def test_fixed(world):
    exchange(world.rank, order=(1, 2))
