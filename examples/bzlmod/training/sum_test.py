import torch
import torch.distributed as dist


def test_sum(world):
    x = torch.ones(4, device=world.device)
    dist.all_reduce(x)
    assert x[0] == world.size
