"""Nobody tells the sampler the epoch, so it shuffles in the same way each time."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

REPORT = "ranks 0-1: SameShuffle: a shuffling DistributedSampler was trained on again at epoch 0"
DATASET = torch.linspace(0, 1, 64).view(16, 4)


def train(model, sampler):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(DATASET, batch_size=2, sampler=sampler):  # BUG
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def test_bug():
    model, sampler = DistributedDataParallel(torch.nn.Linear(4, 2)), DistributedSampler(DATASET)
    for epoch in range(2):
        print(f"epoch {epoch}")
        train(model, sampler)


def test_fixed():
    model, sampler = DistributedDataParallel(torch.nn.Linear(4, 2)), DistributedSampler(DATASET)
    for epoch in range(2):
        print(f"epoch {epoch}")
        sampler.set_epoch(epoch)
        train(model, sampler)
