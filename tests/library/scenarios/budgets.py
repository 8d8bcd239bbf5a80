"""Uses of measure(). Each holds on real ranks, on a GPU and in a dry run."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import disttest

WIDTH, LAYERS = 64, 8
LAYER_BYTES = WIDTH * WIDTH * 4


def layers(world):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, world.device) for _ in range(LAYERS)))


@pytest.mark.parametrize("has_no_sync", [True, False])
def test_accumulation(world, has_no_sync):
    model, batch = nn.parallel.DistributedDataParallel(layers(world)), torch.ones(1, WIDTH)
    with disttest.measure() as used:
        for index in range(4):
            with model.no_sync() if has_no_sync and index < 3 else contextlib.nullcontext():
                model(batch.to(world.device)).sum().backward()
    assert used.bytes("all_reduce") == LAYERS * LAYER_BYTES * (1 if has_no_sync else 4)


@pytest.mark.parametrize("by_layer", [True, False])
def test_sharding(world, by_layer):
    mesh, model = init_device_mesh(world.device.type, (world.size,)), layers(world)
    for module in (*model, model) if by_layer else (model,):
        fully_shard(module, mesh=mesh)
    batch = torch.ones(1, WIDTH, device=world.device)
    model(batch).sum().backward()
    model.zero_grad()
    with disttest.measure() as used:
        model(batch).sum().backward()
    whole = LAYERS * LAYER_BYTES
    assert used.bytes("reduce_scatter_tensor", mesh) == whole
    assert used.count("all_gather_into_tensor") == (2 * LAYERS if by_layer else 1)
    assert (used.peak_memory < 2 * whole) == by_layer


def test_operations_and_groups(world):
    other, x = dist.new_group(), torch.ones(4, device=world.device)
    dist.all_reduce(x)
    with disttest.measure() as outer:
        dist.all_gather([torch.empty_like(x) for _ in range(world.size)], x)
        with disttest.measure() as inner:
            dist.all_reduce(x, group=other, async_op=True).wait()
        dist.broadcast(x, 0)
        dist.barrier()
        (dist.recv if world.rank else dist.send)(x, 1 - world.rank)
    dist.all_reduce(x)
    assert (inner.count(), inner.bytes(), outer.count()) == (1, 16, 5)
    assert (outer.count(group=other), outer.count("all_reduce", dist.group.WORLD)) == (1, 0)
    assert str(outer).splitlines() == [
        "operation   group          calls  bytes",
        "all_gather  default of 2       1     16",
        "all_reduce  subgroup of 2      1     16",
        "barrier     default of 2       1      0",
        "broadcast   default of 2       1     16",
        f"{['send', 'recv'][world.rank]}        default of 2       1     {[16, 0][world.rank]:2}",
    ]


def test_peak(world):
    for device in (world.device, "meta"):
        old = torch.ones(1000, device=device)
        with disttest.measure() as used:
            old.view(10, 100).add_(1)
            for _ in range(3):
                old.clone().view(-1).mul_(2)
            assert used.peak_memory == 4000
            kept = old.clone()
            kept.untyped_storage().resize_(0)
            torch.empty(0, device=device).resize_(1500)
            assert used.peak_memory == 6000
            kept.untyped_storage().resize_(8000)
        old.repeat(9)
        assert used.peak_memory == 8000


def test_peak_of_other_tensors(world):
    mesh = init_device_mesh(world.device.type, (world.size,))
    sharded = DTensor.from_local(torch.ones(1000, device=world.device), mesh, [Shard(0)])
    with disttest.measure() as of_dtensor:
        sharded.sin()
    with disttest.measure() as of_list:
        torch.tensor([1.0, 2.0])
    with disttest.measure() as of_gather:
        sharded.full_tensor().sum()
    assert (of_dtensor.peak_memory, of_list.peak_memory) == (4000, 8)
    assert of_gather.bytes() == 4000 and 8000 <= of_gather.peak_memory <= 8004


def test_bad_arguments():
    with disttest.measure() as used:
        pass
    with pytest.raises(ValueError, match="Did you mean 'all_reduce'"):
        used.count("allreduce")
    with pytest.raises(TypeError, match="ProcessGroup that this rank is in"):
        used.bytes(group=dist.GroupMember.NON_GROUP_MEMBER)


def test_peak_under_inference_mode(world):
    logits, peaks = torch.ones(100, 100, device=world.device), set()
    for mode in (torch.no_grad, torch.inference_mode):
        with disttest.measure() as used, mode():
            torch.nn.functional.cross_entropy(logits, logits[0].long())
        peaks.add(used.peak_memory)
    assert len(peaks) == 1 and min(peaks) > logits.nbytes
