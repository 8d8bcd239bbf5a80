"""One training step of a model under FSDP2 and tensor parallelism, on a mesh that is 8 wide."""

import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 8
BLOCKS = 2


def test_step(world):
    mesh = init_device_mesh("cpu", (world.size // WIDTH, WIDTH), mesh_dim_names=("dp", "tp"))
    blocks = [nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(BLOCKS)]
    model = nn.Sequential(*blocks)
    for block in blocks:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model(torch.randn(4, 32)).sum()
    if str(world.rank) != os.environ.get("RANK_WITHOUT_BACKWARD"):
        loss.backward()
    optimizer.step()
