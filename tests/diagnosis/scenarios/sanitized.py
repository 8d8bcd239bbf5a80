"""For --sanitize. `test_bug_*` must fail, and `test_legal_*` must pass with no warning."""

import contextlib
import copy
import gc
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel
from torch.nn.parallel import DistributedDataParallel

import disttest


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))


def batch():
    return torch.randn(6, 6) ** (1 + dist.get_rank())


def train(model, optimizer=None, steps=3, before_step=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        before_step(step)
        optimizer.step()  # step


def test_bug_one_rank_changes_a_gradient(world):
    model = DistributedDataParallel(network())

    def spoil(step):
        if (step, world.rank) == (1, 0):
            model.module[2].bias.grad.mul_(-3)

    train(model, before_step=spoil)


def test_bug_compressed_average_with_a_rate_of_its_own(world):
    model = DistributedDataParallel(nn.Linear(6, 6, bias=False))
    hook = default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
    model.register_comm_hook(None, hook)
    train(model, torch.optim.SGD(model.parameters(), lr=0.2 if world.rank == 2 else 0.1))


def test_bug_hybrid_sharding_with_a_rate_of_its_own(world):
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(network(), mesh=mesh)
    train(model, torch.optim.SGD(model.parameters(), lr=0.2 if world.rank == 1 else 0.1))


def test_bug_weights_changed_by_hand(world):
    model = DistributedDataParallel(nn.Linear(6, 6, bias=False))  # here
    model(batch()).sum().backward()
    model.module.weight.data -= (0.2 if world.rank == 2 else 0.1) * model.module.weight.grad


def test_bug_rate_of_its_own_under_join(world):
    model = DistributedDataParallel(nn.Linear(6, 6, bias=False))  # here
    with Join([model]):
        train(model, steps=1 + world.rank)
    if world.rank == 2:
        model.module.weight.data.mul_(2)


def test_bug_step_under_no_sync_with_a_logged_loss():
    model = DistributedDataParallel(nn.Linear(6, 6, bias=False))
    with model.no_sync():
        train(model)
    dist.all_reduce(torch.ones(1))


def test_bug_then_a_caught_error(world):
    test_bug_one_rank_changes_a_gradient(world)
    with pytest.raises((ValueError, RuntimeError)):
        dist.all_gather([torch.ones(1)], torch.ones(1))


def with_own_hook(reduces):
    def hook(_, bucket):
        if reduces:
            dist.all_reduce(bucket.buffer())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    model = DistributedDataParallel(network())
    model.register_comm_hook(None, hook)
    return model


def test_unknown_own_hook_that_keeps_gradients_apart():
    train(with_own_hook(reduces=False))


def test_legal_own_hook_that_reduces():
    train(with_own_hook(reduces=True))


def test_legal_weights_changed_by_hand():
    model = DistributedDataParallel(nn.Linear(6, 6, bias=False))
    model(batch()).sum().backward()
    model.module.weight.data -= 0.1 * model.module.weight.grad


@pytest.mark.distributed(sanitize=False)
def test_legal_since_the_marker_wins(world):
    test_bug_one_rank_changes_a_gradient(world)


def test_legal_accumulation_and_batch_norm():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(batch()).sum().backward()
        if step % 2:
            optimizer.step()
    disttest.assert_replicas_equal(model)


def test_legal_training_alone_once_the_wrapper_is_gone():
    train(DistributedDataParallel(model := network()))
    gc.collect()
    train(model)


def test_legal_join(world):
    model = DistributedDataParallel(network())
    with Join([model]):
        train(model, steps=1 + world.rank)


def test_legal_zero():
    model = DistributedDataParallel(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))


def test_legal_local_sgd_of_torch():
    model = DistributedDataParallel(network())
    own, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, own, start_localSGD_iter=1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, PostLocalSGDOptimizer(inner, PeriodicModelAverager(3, warmup_steps=1)), 5)


def test_legal_local_sgd_by_hand(world):
    model = DistributedDataParallel(network())
    with model.no_sync():
        train(model)
    for parameter in model.parameters():
        dist.all_reduce(parameter.data.div_(world.size))


def test_legal_compressed_hook_that_does_not_average():
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_wrapper(debugging_hooks.noop_hook))
    train(model)


def test_legal_power_sgd():
    model = DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, steps=4)


def test_legal_compiled_ddp():
    train(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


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
