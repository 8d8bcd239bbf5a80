import time


def test_one_rank_never_returns(world):
    while world.rank == 1:
        time.sleep(1)
