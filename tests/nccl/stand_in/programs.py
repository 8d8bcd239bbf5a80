"""Programs for the stand-in, on 3 ranks. `# here` is the line to name."""

import functools
import threading
import time

import nccl_stand_in
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from disttest import faults

# What `.item()` does on a GPU: it waits in native code, and nothing says for what.
read_a_value = nccl_stand_in.synchronize


@pytest.fixture
def warm():
    dist.all_reduce(torch.ones(2))
    torch.cuda.synchronize()


@pytest.mark.parametrize("wait", ["synchronize", "item"])
def test_hang_ddp_uneven(world, wait):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(3 if world.rank == 1 else 4):
        model(torch.ones(2)).sum().backward()  # here
        torch.cuda.synchronize() if wait == "synchronize" else read_a_value()


def test_hang_from_autograds_thread(world, warm):
    weight = torch.ones(2, requires_grad=True)
    reduce = functools.partial(nccl_stand_in.all_reduce_from_a_native_thread, dist.group.WORLD)
    (loss := weight.sum()).grad_fn.register_prehook(reduce)
    if world.rank != 1:
        loss.backward()  # here


def test_hang_functional(world, warm):
    if world.rank != 1:
        total = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)  # here
        functional.wait_tensor(total)
        torch.cuda.synchronize()


def test_hang_root_never_comes(world, warm):
    if world.rank != 1:
        dist.broadcast(torch.ones(2), src=1)  # here
        torch.cuda.synchronize()


def test_hang_batched_receive(world, warm):
    if world.rank == 0:
        (work,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.ones(2), 1)])  # here
        work.wait()
        read_a_value()


def test_hang_barrier(world, warm):
    if world.rank != 1:
        dist.barrier()  # here


def test_hang_first_call(world):
    if world.rank != 1:
        dist.all_reduce(torch.ones(2))  # here


def test_knot_all_receive(world):
    dist.recv(torch.ones(2), src=(world.rank - 1) % world.size)  # here


def test_knot_both_send_first(world):
    if world.rank < 2:
        dist.send(torch.ones(2), 1 - world.rank)  # here
        dist.recv(torch.ones(2), 1 - world.rank)
        read_a_value()


def test_race(warm):
    work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
    tensor.sum()  # here
    work.wait()


@pytest.mark.parametrize("meanwhile", ["sleep", "compute", "wait"])
def test_legal_aborts_and_recovers(warm, meanwhile):
    faults.kill(rank=1)
    dist.all_reduce(torch.ones(2))
    if meanwhile == "wait":
        (supervisor := threading.Timer(4, dist.group.WORLD.abort)).start()
        torch.cuda.synchronize()
        supervisor.join()
        return
    end = time.monotonic() + 4
    while time.monotonic() < end:
        time.sleep(4) if meanwhile == "sleep" else torch.ones(300, 300) @ torch.ones(300, 300)
    dist.group.WORLD.abort()


def test_legal_slow_peer(world, warm):
    time.sleep(3 * (world.rank == 1))
    dist.all_reduce(tensor := torch.ones(2))
    read_a_value()
    assert tensor[0] == 3


@pytest.mark.parametrize("by", ["synchronize", "a later call", "the batch's handle"])
def test_legal_use_after_completion(world, warm, by):
    tensor = torch.ones(2)
    if by == "the batch's handle":
        receive = dist.P2POp(dist.irecv, tensor, (world.rank - 1) % 3)
        send = dist.P2POp(dist.isend, torch.ones(2), (world.rank + 1) % 3)
        dist.batch_isend_irecv([receive, send])[0].wait()
    else:
        dist.all_reduce(tensor, async_op=True)
        torch.cuda.synchronize() if by == "synchronize" else dist.all_reduce(tensor)
    tensor.sum()
