"""Each rank runs another expert, so FSDP2 gathers half of one and half of the other."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

REPORT = "rank 1: InvalidArgument: wrong partners: FSDP2's all_gather"


def sharded_experts():
    mesh = init_device_mesh("cpu", (2,))
    return [fully_shard(torch.nn.Linear(4, 4), mesh=mesh) for _ in range(2)]


def test_bug(world):
    experts = sharded_experts()
    experts[world.rank](torch.ones(1, 4))  # BUG


def test_fixed(world):
    for number, expert in enumerate(sharded_experts()):
        expert(torch.ones(1 if number == world.rank else 0, 4))
