"""Each rank shuffles the data in its own way before it takes its share."""

import random

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

REPORT = "ranks 0-1: SamplerMismatch: their shares of this DataLoader overlap"


def train(world, shuffle):
    samples = list(torch.linspace(0, 1, 1024).view(256, 4))
    shuffle(samples)
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(samples[world.rank :: world.size], batch_size=32):  # BUG
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def test_bug(world):
    train(world, random.shuffle)


def test_fixed(world):
    train(world, random.Random(0).shuffle)
