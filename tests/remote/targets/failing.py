def test_one_rank_fails(world):
    print(f"words from rank {world.rank}", flush=True)
    assert world.rank != 1, "planted"
