"""At world size 3."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

from disttest import errors, faults


def test_kill_at_once(world):
    pair = dist.new_group([0, 2])
    dist.barrier()
    faults.kill(1)
    with pytest.raises(RuntimeError, match="by peer"):
        dist.recv(torch.ones(1), src=1)
    total = torch.ones(1)
    dist.all_reduce(total, group=pair)
    assert total.item() == 2


def test_kill_at_the_third_collective(world):
    faults.kill(1, at_collective=3)
    for step in range(2):
        (world.tmp_path / f"{world.rank}-{step}").touch()
        dist.barrier()
    if world.rank == 1:
        dist.barrier()
    with pytest.raises(RuntimeError, match="by peer"):
        dist.recv(torch.ones(1), src=1)
    assert (world.tmp_path / "1-1").exists()


def test_freeze(world):
    group = dist.new_group()
    dist.barrier()
    faults.freeze(1, at_collective=1)
    with pytest.raises(RuntimeError) as caught:
        dist.irecv(torch.ones(1), 1 if world.rank != 1 else 0, group).wait(
            datetime.timedelta(seconds=2)
        )
    assert isinstance(errors.DistributedError.from_exception(caught.value), errors.OperationTimeout)


def test_delay():
    start = time.monotonic()
    dist.barrier()
    faults.delay(2, 0.5, at_collective=1)
    dist.barrier()
    assert time.monotonic() - start >= 0.5


def test_next_test_has_no_fault():
    for _ in range(4):
        dist.barrier()


def test_never_strikes():
    faults.kill(1, at_collective=2)
    dist.barrier()


def test_planned_by_another_rank_only(world):
    if world.rank == 0:
        faults.kill(1)


def test_survivor_fails(world):
    faults.kill(1)
    assert world.rank == 0


def test_survivor_does_not_cope():
    faults.kill(1)
    dist.barrier()


def test_another_rank_dies_too(world):
    faults.kill(1)
    if world.rank == 2:
        os._exit(0)


def test_dies_otherwise_before_the_fault(world):
    faults.kill(1, at_collective=1)
    if world.rank == 1:
        os.kill(os.getpid(), 9)


def test_no_survivor(world):
    faults.kill(world.rank)


@pytest.mark.distributed(phases=[3, 2])
@pytest.mark.parametrize("how", ["at_once", "at_a_collective", "from_one_rank"])
def test_kill_job(world, how):
    if world.phase == 1:
        names = sorted(path.name for path in world.tmp_path.iterdir())
        assert names == ["0-0", "0-1", "1-0", "1-1", "2-0", "2-1"]
        return
    if how == "at_a_collective":
        faults.kill_job(at_collective=2)
    try:
        for step in range(3):
            (world.tmp_path / f"{world.rank}-{step}").touch()
            if step == 1 and (how == "at_once" or (how == "from_one_rank" and world.rank == 1)):
                faults.kill_job()
            dist.barrier()
    finally:
        (world.tmp_path / "unwound").touch()


@pytest.mark.distributed(phases=[3, 1])
def test_fails_after_kill_job(world):
    if world.phase == 0:
        faults.kill_job()
    assert world.size == 3


@pytest.mark.distributed(phases=[3, 1])
def test_fails_beside_kill_job(world):
    assert world.rank != 2
    faults.kill_job()


def test_kill_job_in_the_last_phase():
    faults.kill_job()


@pytest.mark.distributed(phases=[3, 1])
def test_kill_job_never_strikes():
    faults.kill_job(at_collective=2)
    dist.barrier()


@pytest.mark.distributed(phases=[3, 4])
def test_survivor_waits_for_neighbours_of_the_dead(world):
    if world.phase == 0:
        return
    dist.barrier()
    faults.kill(1, at_collective=1)
    with pytest.raises(RuntimeError):
        dist.all_gather([torch.ones(1) for _ in range(world.size)], torch.ones(1))


def test_bad_arguments():
    with pytest.raises(errors.RankOutOfBounds):
        faults.kill(3)
    with pytest.raises(errors.InvalidArgument, match="at_collective"):
        faults.freeze(0, at_collective=0)
    with pytest.raises(errors.InvalidArgument, match="seconds"):
        faults.delay(0, -1)


@pytest.mark.single_process
def test_needs_ranks():
    with pytest.raises(errors.ConfigurationError, match="runs on ranks"):
        faults.kill(0)
