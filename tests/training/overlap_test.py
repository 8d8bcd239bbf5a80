"""How often shares are taken to overlap, over many draws of each way to make them."""

import random

import pytest

from disttest._checks.overlapping_shares import _overlap
from disttest._protocol.training import Taken

DRAWS = 100


def padded(order, multiple):
    return order + order[: -len(order) % multiple]


def own_order(chance, length, rank, ranks):
    return padded(chance.sample(range(length), length), 8 * ranks)[rank::ranks]


def with_replacement(chance, length, rank, ranks):
    return chance.choices(range(length), k=length // ranks)


def a_few_at_random(chance, length, rank, ranks):
    return chance.sample(range(length), length // ranks // 5)


def padded_buckets(chance, length, rank, ranks):
    order = chance.sample(range(length), length)
    buckets = (padded(order[start::3], 4 * ranks) for start in range(3))
    return [each for bucket in buckets for each in bucket[rank::ranks]][::-1]


def findings(draw, ranks, is_seeded):
    length, found = 33 * ranks, 0
    for seed in range(DRAWS):
        chances = [random.Random(f"{seed} {is_seeded or rank}") for rank in range(ranks)]
        shares = [draw(each, length, rank, ranks) for rank, each in enumerate(chances)]
        found += bool(_overlap([Taken(None, b"", each, length - len(each)) for each in shares]))
    return found


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_unrelated_orders_are_found_and_other_draws_are_not(ranks):
    assert findings(own_order, ranks, is_seeded=False) >= 0.98 * DRAWS
    assert findings(own_order, ranks, is_seeded=True) == 0
    assert findings(padded_buckets, ranks, is_seeded=True) == 0
    assert findings(with_replacement, ranks, is_seeded=False) == 0
    assert findings(a_few_at_random, ranks, is_seeded=False) == 0
