"""Meshes with so many ranks that most are forked by lanes which have been warmed up."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard


def test_one_rank_in_a_mesh(world):
    print("<b>the same everywhere</b>" if world.rank != 37 else "the odd one")
    mesh = init_device_mesh("cpu", (world.size // 4, 4))
    for dimension in (1, 0, 1):
        if (world.rank, dimension) != (37, 0):
            dist.all_reduce(torch.ones(1), group=mesh.get_group(dimension))  # here
    dist.barrier()


def test_legal_each_rank_has_its_own_shard(world):
    mesh = init_device_mesh("cpu", (world.size,))
    rows = 1 if world.rank < 50 else 0
    own = torch.full((rows, 3), world.rank)
    result = DTensor.from_local(own, mesh, [Shard(0)], shape=(50, 3), stride=(3, 1)) * 0.5
    assert (result.shape, result.dtype) == ((50, 3), torch.float32)
    assert result.device_mesh.get_coordinate()[0] == world.rank
    assert result.to_local().tolist() == [[world.rank / 2] * 3] * rows


def test_legal_fsdp2_gives_some_ranks_no_rows(world):
    mesh = init_device_mesh("cpu", (world.size,))
    for rows in (50, world.size, world.size + 6):
        whole = torch.arange(rows * 3.0).reshape(rows, 3)
        model = torch.nn.Linear(3, rows, bias=False)
        model.weight = torch.nn.Parameter(whole.clone())
        each = -(-rows // world.size)
        own = whole[world.rank * each :][:each]
        assert fully_shard(model, mesh=mesh).weight.to_local().tolist() == own.tolist()
