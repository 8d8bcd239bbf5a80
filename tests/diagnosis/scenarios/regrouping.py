"""Groups that are split, shrunk or reconfigured. Rank numbers in reports stay the first ones."""

import datetime

import pytest
import torch
import torch.distributed as dist

from disttest import faults

pytestmark = pytest.mark.distributed(world_size=3, backend="nccl_sim")
newer = pytest.mark.skipif(torch.__version__ < "2.16", reason="gloo cannot do this yet")


def total(world, group=None):
    dist.all_reduce(tensor := torch.tensor([world.rank]), group=group)
    return tensor.item()


def handles_of_all(world, store):
    store.set(str(world.rank), dist._get_reconfigure_handle())
    return [store.get(str(rank)).decode() for rank in range(world.size)]


@pytest.fixture
def store(world):
    store = dist.FileStore(str(world.tmp_path / "store"), -1)
    timeout = datetime.timedelta(seconds=600)
    rank, size = world.rank, world.size
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timeout, enable_reconfigure=True
    )
    dist._reconfigure(0, handles_of_all(world, dist.PrefixStore("first", store))).wait()
    return store


@pytest.mark.parametrize("which", ["default", "another"])
def test_legal_shrink(world, which):
    group = None if which == "default" else dist.new_group()
    assert total(world, group) == 3
    if world.rank != 0:
        group = dist.shrink_group([0], group)
        assert total(world, group) == 3
        if which == "default":
            assert total(world, dist.new_group([0, 1])) == 3
            (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())


def test_mismatch_after_a_shrink(world):
    if world.rank != 0:
        dist.shrink_group([0])
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if world.rank == 2 else None))  # here


def test_alone_in_shrink_group(world):
    if world.rank == 1:
        dist.shrink_group([0])  # here


@newer
@pytest.mark.distributed(backend=["gloo", "nccl_sim", "dry_run"])
def test_legal_split(world):
    group = dist.split_group(split_ranks=[[2, 0]])
    if world.rank != 1:
        dist.broadcast(torch.ones(1), 2, group)


@newer
@pytest.mark.distributed(backend=["gloo", "nccl_sim", "dry_run"])
def test_alone_in_split_group(world):
    if world.rank != 1:
        dist.split_group(split_ranks=[[0, 1], [2]])  # here


@newer
def test_split_without_a_non_member(world):
    if world.rank != 1:
        dist.split_group(split_ranks=[[0, 2]])  # here


@newer
@pytest.mark.distributed(backend="gloo", init=False)
def test_legal_reconfigure(world, store):
    assert total(world) == 3
    handles = handles_of_all(world, store)
    faults.kill(0)
    dist._reconfigure(1, handles[:0:-1]).wait()
    assert (dist.get_rank(), total(world)) == (2 - world.rank, 3)


@newer
@pytest.mark.distributed(backend="gloo")
@pytest.mark.parametrize("time", [1, 2])
def test_legal_reconfigure_does_not_outlast_its_test(world, time):
    assert total(world) == 3
    dist.all_gather_object(handles := [None] * 3, dist._get_reconfigure_handle())
    if world.rank != 2:
        dist._reconfigure(time, handles[:2]).wait()
        assert total(world) == 1


@newer
@pytest.mark.distributed(backend="gloo", init=False)
def test_mismatch_after_reconfigure(world, store):
    handles = handles_of_all(world, store)
    if world.rank != 0:
        dist._reconfigure(1, handles[1:]).wait()
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if world.rank == 2 else None))  # here


@newer
@pytest.mark.distributed(backend="gloo", init=False)
def test_alone_in_reconfigure(world, store):
    handles = handles_of_all(world, store)
    if world.rank == 1:
        dist._reconfigure(1, handles[1:]).wait()  # here
