from tests.bazel.targets.roles import role


def test_role(world):
    assert f"rank {world.rank}" in role(world.rank)
