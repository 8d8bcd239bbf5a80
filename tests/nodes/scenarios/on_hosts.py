"""Tests for a job of two hosts with two processes each. `# here` is the line to blame."""

import ctypes
import multiprocessing
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from disttest import faults


def test_legal_one_world(world):
    assert (world.size, world.nodes, world.local_size) == (4, 2, 2)
    assert socket.gethostname() == f"host-{'ab'[world.node]}"
    assert (os.environ["LOCAL_RANK"], os.environ["GROUP_RANK"]) == (
        str(world.rank % 2),
        str(world.node),
    )
    assert "DISTTEST_JOB_KEY" not in os.environ
    (world.node_tmp_path / str(world.rank)).touch()
    dist.all_reduce(total := torch.ones(1))
    assert (total.item(), len(list(world.node_tmp_path.iterdir()))) == (4, 2)


@pytest.mark.distributed(world_size=[2, 3, 8])
def test_legal_first_ranks(world):
    assert socket.gethostname() == f"host-{'aab'[world.rank]}"
    dist.barrier()


@pytest.mark.distributed(world_size=2, nodes=2, init=False)
def test_legal_own_group_with_one_rank_on_each_host(world):
    assert socket.gethostname() == f"host-{'ab'[world.rank]}"
    dist.init_process_group("gloo")
    dist.barrier()


def test_bug_raises(world):
    print(f"words of rank {world.rank}")
    assert world.rank != 3  # here
    dist.barrier()


def test_bug_crashes(world):
    if world.rank == 2:
        ctypes.string_at(0)  # here


def test_bug_deadlock(world):
    if world.rank != 3:
        dist.barrier()  # here


def test_bug_key_is_never_set(world):
    if world.rank != 3:
        dist.distributed_c10d._get_default_store().wait(["never"])  # here


def test_legal_a_child_on_another_host_sets_the_key(world):
    def set_late():
        time.sleep(2)
        dist.TCPStore(*address).set("ready", "yes")

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    child = multiprocessing.get_context("fork").Process(target=set_late)
    if world.rank == 3:
        child.start()
    if world.node == 0:
        dist.TCPStore(*address).wait(["ready"])
    dist.barrier()
    if world.rank == 3:
        child.join()


def test_bug_mismatch(world):
    dist.all_reduce(torch.ones(8 if world.rank == 2 else 4))  # here


@pytest.mark.distributed(timeout=3)
def test_bug_hangs(world):
    time.sleep(1000 * (world.rank == 3))  # here
    dist.barrier()


@pytest.mark.distributed(sanitize=True)
def test_bug_replicas_diverge(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.2 if world.rank == 3 else 0.1).step()  # here


def test_legal_kill_node(world):
    dist.barrier()
    faults.kill_node(1)
    assert world.node == 0


def test_legal_many_calls():
    for _ in range(3000):
        dist.all_reduce(torch.ones(1))


def test_shared_folder(world):
    (world.tmp_path / str(world.rank)).touch()
    dist.barrier()
    assert len(list(world.tmp_path.iterdir())) == world.size
