"""Tests that time disttest from the inside. Rank 0 writes each reading to the file READINGS."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist


def note(value: float) -> None:
    if dist.get_rank() == 0:
        with open(os.environ["READINGS"], "a", encoding="utf-8") as file:
            print(value, file=file)


def empty(number: int) -> None:
    pass


def fails(number: int) -> None:
    note(time.monotonic())
    assert dist.get_rank() != 0
    dist.barrier()


def deadlocks(number: int) -> None:
    note(time.monotonic())
    if dist.get_rank() != 0:
        dist.barrier()


def many_collectives(number: int) -> None:
    note(time.monotonic())
    tensor = torch.zeros(4)
    for _ in range(1000):
        dist.all_reduce(tensor)


@pytest.mark.distributed(fresh=True)
def ddp(number: int) -> None:
    before = len(sys.modules)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(1, 2)).sum().backward()
    note(len(sys.modules) - before)


@pytest.mark.distributed(fresh=True)
def fsdp2(number: int) -> None:
    before = len(sys.modules)
    from torch.distributed.fsdp import fully_shard

    fully_shard(torch.nn.Linear(2, 2))(torch.ones(1, 2)).sum().backward()
    note(len(sys.modules) - before)


# Only the probe that was asked for is collected, or the others would count as its cost.
_copies = pytest.mark.parametrize("number", range(int(os.environ["COUNT"])))
test = _copies(globals()[os.environ["PROBE"]])
