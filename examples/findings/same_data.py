"""Nothing splits the dataset, so every rank computes the same gradient."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

REPORT = "ranks 0-1: SameData: this DataLoader gave the same batches"
DATASET = torch.linspace(0, 1, 64).view(16, 4)


def train(loader):
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:  # BUG
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def test_bug():
    train(DataLoader(DATASET, batch_size=2))


def test_fixed():
    train(DataLoader(DATASET, batch_size=2, sampler=DistributedSampler(DATASET)))
