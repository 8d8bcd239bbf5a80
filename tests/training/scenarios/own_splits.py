"""Programs that split data by their own means. `test_bug_*` must fail, and `test_legal_*` pass."""

import itertools
import random

import numpy
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from tests.training.scenarios.data import network, train, wrapped
from tests.training.scenarios.samplers import Augmented

COUNT = 192
ROWS = torch.linspace(0, 1, 4 * COUNT).view(COUNT, 4)


class Computed(data.Dataset):
    """It stores nothing that tells its samples apart."""

    def __init__(self, length=1000):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.randn(4)


class Drawn:
    """A sampler that calls a function for each pass, and has no length."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


def order(seed, length=COUNT):
    return random.Random(seed).sample(range(length), length)


def batches(seed):
    return [list(range(8 * each, 8 * each + 8)) for each in order(seed, COUNT // 8)]


def sampled(draw, dataset=ROWS, **options):
    return DataLoader(dataset, 32, sampler=Drawn(draw), **options)


SPLITS = {
    "list": lambda seed, own: DataLoader(list(ROWS[order(seed)])[own], 32, shuffle=True),
    "subset": lambda seed, own: DataLoader(Subset(Computed(), order(seed, 1000)[own]), 256),
    "indices": lambda seed, own: DataLoader(ROWS, 32, sampler=order(seed)[own]),
    "rows": lambda seed, own: sampled(lambda: range(COUNT)[own], Augmented(ROWS[order(seed)])),
    "sampler": lambda seed, own: sampled(lambda: numpy.array(order(seed))[own], Computed(COUNT)),
    "batches": lambda seed, own: DataLoader(ROWS, batch_sampler=batches(seed)[own]),
    "workers": lambda seed, own: sampled(
        lambda: torch.tensor(order(seed))[own], num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_bug_overlap(world, kind):
    train(wrapped(), SPLITS[kind](world.rank, slice(world.rank, None, 2)))


def test_bug_overlap_in_a_short_pass(world):
    sampler = data.SubsetRandomSampler(order(world.rank)[world.rank :: 2])
    train(wrapped(), itertools.islice(DataLoader(ROWS, 2, sampler=sampler), 2))


@pytest.mark.distributed(world_size=4)
def test_bug_overlap_in_the_second_epoch_of_pairs(world):
    model, place, seeds = wrapped(), world.rank // 2, iter([0, world.rank // 2])
    loader = sampled(lambda: order(next(seeds))[place::2])
    for _ in range(2):
        train(model, loader, lambda batch: batch[world.rank % 2 :: 2])


@pytest.mark.parametrize("kind", SPLITS)
def test_legal_split_of_one_order(world, kind):
    model = wrapped()
    for epoch in range(2):
        loader = SPLITS[kind](epoch, slice(world.rank, None, 2))
        next(iter(loader))
        train(model, loader)


def test_legal_pass_of_one_rank_at_the_same_line(world):
    model = wrapped()
    for epoch in range(2):
        loader = sampled(lambda epoch=epoch: order(epoch)[world.rank :: 2])
        train(model, loader)
        if world.rank == 0:
            train(network(), loader)


def test_legal_ways_to_draw_at_random(world):
    half, own = COUNT // 2, order(world.rank)
    for loader in (
        DataLoader(ROWS, 32, sampler=data.RandomSampler(ROWS, num_samples=half)),
        DataLoader(ROWS, 32, sampler=data.WeightedRandomSampler([1] * COUNT, half, False)),
        sampled(lambda: random.choices(range(COUNT), k=half)),
        sampled(lambda: own[:32]),
        itertools.islice(sampled(lambda: own), 3),
        sampled(lambda: own),
        DataLoader(ROWS[own], 32),
    ):
        train(wrapped(), loader)


def test_legal_own_data_with_a_part_held_out(world):
    for length in (100, 400):
        rows = torch.randn(length, 4)
        train(wrapped(), DataLoader(data.random_split(rows, [0.5, 0.5])[0], 100))


def test_legal_samples_that_ranks_have_in_common(world):
    padded = order(0) + order(1)[:64]
    train(wrapped(), sampled(lambda: padded[128 * world.rank :][:128]))
    train(wrapped(), DataLoader(ROWS[32 * world.rank :][:64], 32))
    train(wrapped(), DataLoader(torch.randint(3, (64, 4)).float(), 32))


@pytest.mark.distributed(world_size=4)
def test_legal_repeated_augmentation(world):
    twice = numpy.repeat(order(0), 2)[: COUNT * 3 // 4].tolist() + order(0)[-COUNT // 4 :]
    train(wrapped(), sampled(lambda: twice[world.rank :: 4], Augmented(ROWS)), lambda x: x[:1])


def test_legal_keys_that_are_no_indices(world):
    keys = [(each, 224) for each in range(world.rank, 64, 2)]
    train(wrapped(), sampled(lambda: keys, Computed()))
    train(wrapped(), sampled(lambda: map(str, keys), dict.fromkeys(map(str, keys), ROWS[0])))


class Stream(data.IterableDataset):
    def __init__(self, rows, is_split):
        self.rows, self.is_split = rows, is_split

    def __iter__(self):
        worker = data.get_worker_info()
        for row in self.rows[worker.id :: 2] if worker and self.is_split else self.rows:
            yield from (row, row)  # Data echoing.


@pytest.mark.parametrize("workers", [0, 2])
def test_legal_stream_that_repeats_each_batch(world, workers):
    stream = Stream(ROWS[world.rank :: 48], is_split=True)
    train(wrapped(), DataLoader(stream, num_workers=workers))


def test_bug_workers_of_a_stream_that_is_cut_short(world):
    stream = Stream(ROWS[world.rank :: 48], is_split=False)
    train(wrapped(), itertools.islice(DataLoader(stream, 2, num_workers=2), 3))
