"""Each test hangs for good at world size 3. The per-test timeout would never come."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel

from disttest import faults, free_port

KEPT = []
pytestmark = pytest.mark.distributed(timeout=200)


def test_one_rank_finishes(world):
    if world.rank != 1:
        all_reduce(torch.ones(2, 3))  # others


def test_one_rank_goes_on(world):
    if world.rank == 2:
        dist.barrier()  # here


def test_different_collectives(world):
    if world.rank == 1:
        dist.broadcast(torch.ones(4), src=0)  # here
    else:
        dist.barrier()  # others


def test_different_groups(world):
    other = dist.new_group()
    if world.rank == 0:
        dist.all_reduce(torch.ones(1), group=other)  # here
    else:
        dist.all_reduce(torch.ones(1))  # others


def test_all_receive(world):
    dist.recv(torch.ones(1), src=(world.rank + 1) % world.size)  # here


def test_receive_from_anyone(world):
    if world.rank == 0:
        dist.recv(torch.ones(1))  # others


def test_sender_finishes(world):
    if world.rank == 0:
        dist.recv(torch.ones(1), src=2)  # others


def test_wrong_tag(world):
    if world.rank == 0:
        dist.send(torch.ones(1), dst=1, tag=1)  # others
    if world.rank == 1:
        dist.recv(torch.ones(1), src=0, tag=2)


def test_waits_for_a_handle(world):
    if world.rank != 1:
        handles = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]  # others
        handles[0].wait()


def test_waits_for_a_future(world):
    if world.rank != 1:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()  # others


def test_waits_for_a_callback(world):
    if world.rank != 1:
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()  # others
        future.then(lambda done: done.value()).then(lambda done: done.value()).wait()


def test_waits_for_all_of_several(world):
    futures = [dist.barrier(async_op=True).get_future()]
    if world.rank != 1:
        futures.append(dist.all_reduce(torch.ones(1), async_op=True).get_future())  # others
    torch.futures.wait_all(futures)


def test_waits_for_what_follows_a_collection(world):
    if world.rank != 1:
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()  # others
        inner = torch.futures.collect_all([future]).then(lambda done: done.value())
        torch.futures.collect_all([inner]).wait()


def test_new_group_without_a_member(world):
    if world.rank != 1:
        dist.new_group()  # others


@pytest.mark.distributed(init=False)
def test_init_without_a_member(world):
    if world.rank != 1:
        dist.init_process_group("gloo")  # others


def test_barrier_in_finally(world):
    try:
        if world.rank == 1:
            raise KeyError("the real cause")
        dist.recv(torch.ones(1), src=1)
    finally:
        dist.barrier()  # here


def test_ddp_with_uneven_inputs(world):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(2 if world.rank == 1 else 3):
        model(torch.ones(1, 2)).sum().backward()  # others


def test_functional_collective(world):
    if world.rank != 1:
        functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).tolist()  # others


def test_survivors_wait_for_a_frozen_rank():
    faults.freeze(1)  # here
    dist.barrier()  # others


def test_waits_for_a_key(world):
    if world.rank != 1:
        dist.distributed_c10d._get_default_store().wait(["ready"])  # others


def test_waits_for_a_key_in_its_own_store(world):
    ports = [free_port()]
    dist.broadcast_object_list(ports)
    KEPT.append(dist.TCPStore("127.0.0.1", ports[0], world.size, is_master=world.rank == 0))
    if world.rank != 1:
        KEPT[-1].get("address")  # others


def test_drops_a_handle(world):
    if world.rank == 1:
        for tag in range(2):
            dist.isend(torch.ones(1), 0, tag=tag)  # here
    dist.barrier()
    if world.rank == 0:
        dist.recv(torch.ones(1), 1)  # others


def test_late_for_a_monitored_barrier(world):
    dist.barrier()
    if world.rank == 2:
        time.sleep(3600)  # here
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=1))  # others


def synchronise():
    dist.barrier()


def test_comes_through_a_helper(world):
    if world.rank != 1:
        synchronise()  # others


def test_extra_barrier_meets_the_next(world):
    if world.rank == 1:
        dist.barrier()  # here
    for _ in range(3):
        dist.barrier()


def test_skipped_call_shows_only_later(world):
    if world.rank != 1:
        dist.all_reduce(torch.ones(1))  # here
    dist.all_reduce(torch.ones(1))
    dist.barrier()


def test_own_lines_before_a_deadlock(world):
    if world.rank == 1:
        dist.barrier()
    else:
        dist.barrier()
    if world.rank == 2:
        dist.barrier()  # here
