"""Trainers whose weights are DTensors, and what they do after their last step."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh

pytestmark = pytest.mark.distributed(world_size=2, resume=True)


def whole_weight(model):
    return model.weight.full_tensor().detach().clone()


@torch.no_grad()
def load(model, weight):
    model.weight.copy_(distribute_tensor(weight, model.weight.device_mesh, model.weight.placements))


def train(world, after_step, steps=3, mesh=None):
    """It saves after the last step but one. Returns the model, and the weight that it loaded."""
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(2, 4, bias=False), torch.randn(steps, 3, 2)
    fully_shard(model, mesh=mesh or init_device_mesh("cpu", (world.size,)))
    optimizer, path = torch.optim.SGD(model.parameters(), 0.1), world.tmp_path / "last.pt"
    if (loaded := torch.load(path) if path.exists() else None) is not None:
        load(model, loaded)
    dist.barrier()
    for step in range(0 if loaded is None else steps - 1, steps):
        optimizer.zero_grad()
        model(batches[step]).square().mean().backward()
        optimizer.step()
        after_step(model, step)
        weight = whole_weight(model)
        if step == steps - 2 and world.rank == 0:
            torch.save(weight, partial := path.with_name("partial"))
            os.replace(partial, path)
    return model, loaded


def end_with_best(world, restores):
    """The mesh is a slice of another, which cannot name its ranks once the group is gone."""
    seen, mesh = [], init_device_mesh("cpu", (world.size, 1), mesh_dim_names=("dp", "tp"))
    model, loaded = train(world, lambda each, _: seen.append(whole_weight(each)), 2, mesh["dp"])
    load(model, loaded if restores and loaded is not None else seen[0])
    dist.destroy_process_group()


def test_loses_its_best_shards(world):
    end_with_best(world, restores=False)


@pytest.mark.distributed(world_size=2, resume=[2, 1])
def test_legal_best_shards(world):
    end_with_best(world, restores=True)


def keep_copy(world, is_gathered, share):
    """A resumed run makes it after its only step. With a `share` under 1 it is an average."""

    @torch.no_grad()
    def update(model, step):
        weight = whole_weight(model) if is_gathered else model.weight.clone()
        made[:] = made or [torch.nn.ParameterList([weight])]
        made[0][0].mul_(1 - share).add_(weight, alpha=share)

    made = []
    train(world, update)


@pytest.mark.parametrize("is_gathered", [True, False])
def test_legal_late_copy_of_shards(world, is_gathered):
    keep_copy(world, is_gathered, share=1)


def test_loses_its_gathered_average(world):
    keep_copy(world, is_gathered=True, share=0.5)
