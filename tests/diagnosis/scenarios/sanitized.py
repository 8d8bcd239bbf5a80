"""For --sanitize. `test_bug_*` must fail, and `test_legal_*` must pass with no warning."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel
from torch.nn.parallel import DistributedDataParallel

import disttest


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))


def batch():
    return torch.randn(6, 6) ** (1 + dist.get_rank())


def train(model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()


def test_legal_join(world):
    model = DistributedDataParallel(network())
    with Join([model]):
        train(model, steps=1 + world.rank)


def test_legal_zero():
    model = DistributedDataParallel(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))


def test_legal_fsdp():
    model = network()
    for layer in (model[0], model[2], model):
        fully_shard(layer)
    train(model)


def test_legal_tensor_parallelism():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    reference = copy.deepcopy(model)
    plan = {"0": tensor_parallel.ColwiseParallel(), "1": tensor_parallel.RowwiseParallel()}
    tensor_parallel.parallelize_module(model, init_device_mesh("cpu", (3,)), plan)
    for each in (model, reference):
        each(torch.ones(2, 6)).sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    disttest.assert_matches_reference(model, reference)
    disttest.assert_replicas_equal(model)


@pytest.mark.parametrize("name", ["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"])
def test_legal_pipeline(world, name):
    count = 2 if "Interleaved" in name else 1
    stages = [
        pipelining.PipelineStage(nn.Linear(6, 6), index, count * world.size, world.device)
        for index in range(world.rank, count * world.size, world.size)
    ]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages if count > 1 else stages[0], 3, loss_fn=nn.MSELoss())
    for _ in range(2):
        inputs = [batch()] if world.rank == 0 else []
        schedule.step(*inputs, target=batch() if world.rank == world.size - 1 else None)
    assert all(stage.submod.weight.grad is not None for stage in stages)


def test_bug_key_is_never_set(world):
    if world.rank != 1:
        dist.distributed_c10d._get_default_store().wait(["never"])


def test_legal_an_orphan_of_the_other_zygote_sets_the_key(world):
    path = str(world.tmp_path / "store")
    store = dist.FileStore(path)
    if world.rank == 1:
        if (child := os.fork()) == 0:
            if os.fork() == 0:
                time.sleep(2)
                dist.FileStore(path).set("ready", "yes")
            os._exit(0)
        os.waitpid(child, 0)
    if world.rank == 0:
        store.wait(["ready"])
    dist.barrier()
