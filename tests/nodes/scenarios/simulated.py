"""Tests on simulated nodes. `# here` is the line to blame."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist

from disttest import errors, faults

two_nodes = pytest.mark.distributed(nodes=2, world_size=4)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.distributed(nodes=[1, 2, 4], world_size=4)
def test_variables(world):
    size = 4 // world.nodes
    assert (world.node, world.local_rank, world.local_size) == (*divmod(world.rank, size), size)
    expected = {
        "RANK": world.rank,
        "ROLE_RANK": world.rank,
        "LOCAL_RANK": world.local_rank,
        "GROUP_RANK": world.node,
        "WORLD_SIZE": 4,
        "ROLE_WORLD_SIZE": 4,
        "LOCAL_WORLD_SIZE": size,
        "GROUP_WORLD_SIZE": world.nodes,
    }
    assert {name: int(os.environ[name]) for name in expected} == expected
    assert dist.is_torchelastic_launched() == (world.nodes > 1)
    for folder in (world.node_tmp_path, tempfile.gettempdir(), os.environ["TMPDIR"]):
        assert os.path.isdir(folder)
        assert [each == folder for each in gathered(folder)] == [
            rank // size == world.node for rank in range(4)
        ]
    assert len(set(gathered(world.tmp_path))) == 1


@pytest.mark.distributed(nodes=2, phases=[4, 2])
def test_a_nodes_folder_lasts_through_the_phases(world):
    if world.phase == 0:
        (world.node_tmp_path / str(world.rank)).touch()
    else:
        names = sorted(path.name for path in world.node_tmp_path.iterdir())
        assert names == [str(2 * world.node), str(2 * world.node + 1)]


@two_nodes
def test_bug_downloads_on_rank_0_only(world):
    if world.rank == 0:
        (world.node_tmp_path / "data").write_text("1")
    dist.barrier()
    (world.node_tmp_path / "data").read_text()  # here


@two_nodes
def test_bug_local_rank_for_rank(world):
    if world.rank != 3:
        dist.all_reduce(torch.ones(1))


@two_nodes
def test_kill_node(world):
    first_node = dist.new_group([0, 1])
    dist.barrier()
    faults.kill_node(1)
    assert world.node == 0
    dist.barrier(first_node)


@two_nodes
def test_bug_kill_node_never_strikes():
    faults.kill_node(1, at_collective=2)
    dist.barrier()


@two_nodes
def test_kill_node_wants_a_node():
    with pytest.raises(errors.InvalidArgument, match="from 0 to 1"):
        faults.kill_node(2)


@pytest.mark.distributed(nodes=2, world_size=3)
def test_bug_uneven():
    pass
