import os

import pytest


def test_anywhere(world):
    assert int(os.environ["LOCAL_WORLD_SIZE"]) * world.nodes == world.size


@pytest.mark.distributed(nodes=2)
def test_on_two_nodes(world):
    assert world.node == world.rank
