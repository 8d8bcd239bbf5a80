"""The model is called past its DDP wrapper, so no gradient is averaged."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

REPORT = "ReplicaMismatch: weight differs from its replica"


pytestmark = pytest.mark.distributed(sanitize=True)


def train(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2, 4) * rank).sum().backward()
    optimizer.step()  # BUG


def test_bug(world):
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    train(model.module, world.rank)


def test_fixed(world):
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    train(model, world.rank)
