"""The model is called past its DDP wrapper, so no gradient is averaged."""

import torch
from torch.nn.parallel import DistributedDataParallel

REPORT = "ranks 0-1: ReplicaMismatch: weight has differed between these ranks since step 1"


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()  # BUG
        optimizer.step()


def test_bug():
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    train(model.module)


def test_fixed():
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    train(model)
