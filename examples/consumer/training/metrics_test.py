import statistics

import pytest
from training.metrics import global_mean


def test_mean_of_uneven_shares(world, losses):
    share = losses[world.rank :: world.size]
    assert global_mean(share, world.device) == pytest.approx(statistics.mean(losses))
