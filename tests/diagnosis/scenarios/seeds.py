"""Tests that report what differs between their ranks."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist

from disttest._observer import skew


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_plain(record_property):
    hashes = from_all(hash("loss"))
    draws = from_all((random.random(), numpy.random.rand(), torch.rand(1).item()))
    record_property("values", repr((hashes, draws)))
    record_property("distinct_hashes", len(set(hashes)))
    record_property("distinct_draws", min(len(set(each)) for each in zip(*draws, strict=True)))


@pytest.mark.distributed(seed_per_rank=True)
def test_marked(record_property):
    test_plain(record_property)


def test_pauses(record_property, monkeypatch):
    monkeypatch.setattr(skew, "sleep", (pauses := []).append)
    for line in range(30):
        exec(compile("\n" * line + "dist.barrier()", __file__, "exec"))
    totals = from_all(sum(pauses))
    assert max(totals) <= 0.4  # The pause at the start had the rest.
    record_property("held_back", [rank for rank, total in enumerate(totals) if total])
