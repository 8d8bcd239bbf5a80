"""Each rank sums the loss of its samples, and DDP then averages those sums."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

REPORT = "ranks 0-1: TrainingMismatch: step 1: the gradients"

pytestmark = pytest.mark.distributed(same_as_one_rank=True)


def train(world, reduce_losses):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.randn(8, 4).chunk(world.size)[world.rank]
    reduce_losses(model(batch).square()).backward()
    optimizer.step()  # BUG


def test_bug(world):
    train(world, reduce_losses=torch.sum)


def test_fixed(world):
    train(world, reduce_losses=torch.mean)
