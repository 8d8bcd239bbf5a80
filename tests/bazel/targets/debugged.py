def test_stops_on_rank_1(world):
    if world.rank == 1:
        breakpoint()
