"""Each rank gives its sampler another seed, so the ranks' shares do not fit together."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

REPORT = "ranks 0-1: SamplerMismatch: rank 0 shuffles with seed 42 at epoch 0, but rank 1"
DATASET = torch.linspace(0, 1, 64).view(16, 4)


def train(sampler):
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(DATASET, batch_size=2, sampler=sampler):  # BUG
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def test_bug(world):
    train(DistributedSampler(DATASET, seed=42 + world.rank))


def test_fixed():
    train(DistributedSampler(DATASET, seed=42))
