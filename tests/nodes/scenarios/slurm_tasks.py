"""Tests for a job of two tasks on host-a and three on host-b, each bound to one CPU."""

import os
import socket

import pytest
import torch
import torch.distributed as dist


def test_all_tasks(world):
    assert socket.gethostname() == f"host-{'aabbb'[world.rank]}"
    assert (world.local_rank, world.local_size) == ((0, 1, 0, 1, 2)[world.rank], 2 + world.node)
    assert str(sorted(os.sched_getaffinity(0))) == os.environ["ALL_CPUS"]
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 5


@pytest.mark.distributed(nodes=2)
def test_even_split(world):
    assert socket.gethostname() == f"host-{'aabb'[world.rank]}"
    dist.barrier()
