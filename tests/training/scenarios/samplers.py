"""How ranks split a data set. `test_bug_*` must fail, and `test_legal_*` pass."""

import itertools
import random
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    random_split,
)

from tests.training.scenarios.data import (
    ROWS,
    averaging,
    evaluate,
    network,
    sharded,
    split,
    train,
    train_epochs,
    whole,
    wrapped,
)


@pytest.mark.distributed(world_size=3)
def test_bug_split_by_seeds(world):
    """A rank's second epoch has the order of the next rank's first."""
    train_epochs(sharded(), split(seed=world.rank), range(4))


def test_bug_split_by_epochs(world):
    train_epochs(wrapped(), split(), [3, 4] if world.rank == 0 else [0, 1])


def test_bug_split_by_one_shuffle(world):
    model = network()
    train(model, split(shuffle=world.rank == 1), before_step=averaging(*model.parameters()))


def test_bug_split_by_subsets():
    train(wrapped(), split(Subset(random_split(ROWS, [12, 4])[0], torch.arange(8))))


def test_bug_split_by_uneven_subsets(world):
    train(wrapped(), split(Subset(ROWS, range(world.rank, 15, 2))))


class Augmented(Dataset):
    def __init__(self, samples, load=lambda sample: sample):
        self.samples, self.load, self.cache = samples, load, [None] * len(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.cache[index] = torch.as_tensor(self.load(self.samples[index])).float()
        return self.cache[index] + torch.randn(4)


MANY = torch.linspace(0, 1, 1600).view(400, 4)
UNSEEDED = {
    "tensor": lambda: Augmented(ROWS[torch.randperm(16)]),
    "array": lambda: Augmented(numpy.random.permutation(MANY.numpy())),
    "paths": lambda: Augmented(
        [Path(f"{each}.png") for each in random.sample(range(50), 40)], lambda path: int(path.stem)
    ),
    "subset": lambda: Augmented(random_split(MANY, [48, 352])[1]),
    "second_part": lambda: ConcatDataset([MANY, random.sample(list(ROWS), 16)]),
}


@pytest.mark.parametrize("kind", UNSEEDED)
def test_bug_split_by_orders(kind):
    next(iter(loader := split(UNSEEDED[kind]())))
    train(wrapped(), itertools.islice(loader, 3))


def test_bug_split_by_later_orders():
    model, loader = wrapped(), split(rows := list(ROWS))
    next(iter(loader))
    for epoch in range(2):
        train_epochs(model, loader, [epoch])
        random.shuffle(rows)


def test_legal_order_that_is_agreed_on_after_a_peek():
    model, loader = wrapped(), split(rows := random.sample(list(ROWS), 16))
    next(iter(loader))
    evaluate(model, [ROWS])
    rows[:] = ROWS
    train(model, loader)


def test_legal_data_that_each_rank_makes_up(world):
    counted = torch.arange(32.0)[:, None].repeat(1, 4)
    for rows in (torch.randn(32, 4), torch.randint(2, (64, 4)), counted + world.rank, MANY):
        train(wrapped(), itertools.islice(split(Augmented(rows)), 3))


def test_legal_attributes_that_cannot_be_read():
    class Config:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    dataset = Augmented(ROWS)
    dataset.more = Config(), [Config()] * 16, weakref.proxy(Augmented(ROWS)), numpy.broadcast(ROWS)
    train(wrapped(), split(dataset))


def test_legal_own_order_with_no_split():
    train(wrapped(), whole(UNSEEDED["tensor"]()))


@pytest.mark.distributed(world_size=4)
def test_legal_an_order_for_each_pair_of_ranks(world):
    pair, place = divmod(world.rank, 2)
    train(wrapped(), split(Augmented(ROWS.flip(0) if pair else ROWS), num_replicas=2, rank=place))


@pytest.mark.distributed(world_size=4)
def test_bug_split_by_local_rank(world):
    train(wrapped(), split(Augmented(ROWS), rank=world.rank % 2))


def test_legal_a_rank_goes_through_several_shares(world):
    model = wrapped()
    for epoch in range(2):
        train(model, split(MANY[:48], num_replicas=6, rank=2 * epoch + world.rank))


def test_legal_subsets_that_are_alike_or_not_split(world):
    seeded = random_split(ROWS, [12, 4], generator=torch.Generator().manual_seed(0))[0]
    train(wrapped(), split(seeded))
    own = Subset(ROWS, range(world.rank, 16, 2))
    train(wrapped(), split(own, num_replicas=1, rank=0, seed=world.rank))


def test_legal_seeds_that_differ_to_no_effect(world):
    train(wrapped(), split(seed=world.rank, shuffle=False))
    train_epochs(wrapped(), split(seed=world.rank), [1 - world.rank])
    train(network(), split(seed=7 * world.rank))  # An ensemble.


def test_legal_sampler_that_shuffles_its_own_share(world):
    class Sampler(DistributedSampler):
        def __iter__(self):
            order = torch.randperm(8, generator=torch.Generator().manual_seed(self.seed))
            return iter((order * 2 + self.rank).tolist())

    train(wrapped(), DataLoader(ROWS, 2, sampler=Sampler(ROWS, seed=world.rank)))


@pytest.mark.distributed(world_size=4)
def test_legal_a_data_set_for_each_pair_of_ranks(world):
    pair, place = divmod(world.rank, 2)
    train_epochs(wrapped(), split(ROWS + pair, num_replicas=2, rank=place, seed=pair), range(2))
