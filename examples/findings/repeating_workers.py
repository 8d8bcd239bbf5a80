"""A stream is split among the ranks, but not among each rank's workers."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

REPORT = "ranks 0-1: SameData: the 2 workers of this DataLoader gave the same batches"
DATASET = torch.linspace(0, 1, 64).view(16, 4)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SplitStream(Stream):
    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers])


def train(stream):
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(stream, 2, num_workers=2, multiprocessing_context="fork"):  # BUG
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def test_bug(world):
    train(Stream(DATASET[world.rank :: world.size]))


def test_fixed(world):
    train(SplitStream(DATASET[world.rank :: world.size]))
