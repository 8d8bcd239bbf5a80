"""Tests that report what differs between their ranks, and failures with and without draws."""

import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist

import disttest

DRAWS = {"random": random.random, "numpy": numpy.random.rand, "torch": lambda: torch.rand(1).item()}


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_plain(record_property):
    hashes = from_all(hash("loss"))
    draws = from_all([draw() for draw in DRAWS.values()])
    record_property("values", repr((hashes, draws)))
    record_property("rank_0", repr(draws[0]))
    record_property("distinct_hashes", len(set(hashes)))
    record_property("distinct_draws", {len(set(each)) for each in zip(*draws, strict=True)})
    record_property("variable", os.environ.get("PYTHONHASHSEED"))


@pytest.mark.distributed(seed_per_rank=False)
def test_marked(record_property):
    test_plain(record_property)


class TestSetUp(disttest.TestCase):
    def test_seeds_all_ranks_alike(self):
        self.assertEqual(len(set(from_all(torch.initial_seed()))), 1)

    @pytest.mark.distributed(seed_per_rank=True)
    def test_unless_told_otherwise(self):
        self.assertEqual(len(set(from_all(torch.initial_seed()))), dist.get_world_size())


@pytest.mark.parametrize("name", DRAWS)
def test_unseeded_raises(name):
    assert len(set(from_all(sum(DRAWS[name]() for _ in range(1000))))) == 1


def test_unseeded_hangs():
    for _ in range(20):
        if torch.rand(()) < 0.5:
            dist.all_reduce(torch.ones(1))
        dist.barrier()


@pytest.mark.parametrize("seed", [lambda rank: 1234, lambda rank: rank], ids=["alike", "by_rank"])
def test_other_seeded(world, seed):
    for function in (random.seed, numpy.random.seed, torch.manual_seed):
        function(seed(world.rank))
    assert not all(draw() for draw in DRAWS.values())


def test_other_without_draws():
    raise KeyError


def test_other_where_only_rank_0_draws(world):
    assert not from_all(torch.rand(1).item() if world.rank == 0 else None)
