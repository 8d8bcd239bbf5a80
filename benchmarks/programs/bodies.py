"""The 60 small tests that every harness runs: 6 operations on 10 sizes."""

import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist


def all_reduce(count: int) -> None:
    tensor = torch.ones(count)
    dist.all_reduce(tensor)
    assert tensor[-1] == dist.get_world_size()


def broadcast(count: int) -> None:
    tensor = torch.full((count,), dist.get_rank())
    dist.broadcast(tensor, src=1)
    assert tensor[-1] == 1


def all_gather(count: int) -> None:
    parts = [torch.empty(count) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, torch.full((count,), float(dist.get_rank())))
    assert [part[0] for part in parts] == list(range(len(parts)))


def reduce(count: int) -> None:
    tensor = torch.full((count,), dist.get_rank())
    dist.reduce(tensor, dst=0, op=dist.ReduceOp.MAX)
    assert dist.get_rank() != 0 or tensor[0] == dist.get_world_size() - 1


def ring(count: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    received = torch.empty(count)
    sending = dist.isend(torch.full((count,), float(rank)), (rank + 1) % size)
    dist.recv(received, (rank - 1) % size)
    sending.wait()
    assert received[0] == (rank - 1) % size


def barrier(count: int) -> None:
    dist.barrier()


_ALL: dict[str, Callable[[], None]] = {
    f"test_{body.__name__}_{2**power}": functools.partial(body, 2**power)
    for power in range(10)
    for body in (all_reduce, broadcast, all_gather, reduce, ring, barrier)
}
TESTS = dict(list(_ALL.items())[: int(os.environ.get("SAMPLE", len(_ALL)))])
SIZE = int(os.environ["RANKS"])
