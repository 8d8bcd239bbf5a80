"""Each test keeps some ranks waiting for several looks, and must pass at world size 3."""

import concurrent.futures
import datetime
import functools
import inspect
import multiprocessing
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

PAUSE = 2


def test_sleeps(world):
    if world.rank == 1:
        time.sleep(PAUSE)
    dist.barrier()


def test_waits_for_a_slow_callback(world):
    if world.rank == 0:
        time.sleep(0.2)  # Or the callback might run at once, in the main thread.
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    if world.rank == 1:
        future = future.then(lambda _: time.sleep(PAUSE))
    future.wait()
    dist.barrier()


def test_waits_for_all_while_a_peer_is_late(world):
    futures = [dist.barrier(async_op=True).get_future()]
    time.sleep(PAUSE * (world.rank == 1))
    futures.append(dist.all_reduce(torch.ones(1), async_op=True).get_future())
    torch.futures.wait_all(futures)


def test_computes_in_backward_with_work_pending(world):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            time.sleep(PAUSE)
            return gradient

    other = dist.new_group()
    if world.rank == 1:
        pending = dist.all_reduce(torch.ones(1), group=other, async_op=True)
        Slow.apply(torch.ones(1, requires_grad=True)).backward()
        dist.barrier()
        pending.wait()
    else:
        dist.barrier()
        dist.all_reduce(torch.ones(1), group=other)


def test_async_work_in_another_order(world):
    first, second = dist.new_group(), dist.new_group()
    groups = [first, second] if world.rank else [second, first]
    handles = [dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)]
    time.sleep(PAUSE)
    handles.append(dist.all_reduce(torch.ones(1), group=groups[1], async_op=True))
    for handle in handles:
        handle.wait()


def test_a_timer_ends_the_wait(world):
    timer = threading.Timer(PAUSE, dist.send, (torch.ones(1), (world.rank + 1) % world.size))
    timer.start()
    dist.recv(torch.ones(1), (world.rank - 1) % world.size)
    timer.join()


def test_a_pool_thread_ends_the_wait(world):
    def send_later():
        time.sleep(PAUSE)
        dist.send(torch.ones(1), (world.rank + 1) % world.size)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(send_later)
        dist.recv(torch.ones(1), (world.rank - 1) % world.size)


def test_mocks_what_the_harness_might_call(world):
    with (
        mock.patch("time.monotonic", side_effect=[1, 2]),
        mock.patch("time.process_time"),
        mock.patch("os.getpid", return_value=1),
        mock.patch("torch.distributed.get_rank", return_value=0),
    ):
        dist.all_reduce(torch.ones(1))
        time.sleep(PAUSE)
        assert [time.monotonic(), time.monotonic()] == [1, 2]


def test_large_transfers():
    tensor = torch.ones(32 * 2**20)
    dist.broadcast(tensor, src=0)
    dist.all_reduce(tensor)


def test_bounded_by_the_group(world):
    group = dist.new_group(timeout=datetime.timedelta(seconds=PAUSE + 3))
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier(group)
    dist.barrier()


def test_waits_for_all_and_one_is_bounded_by_its_group(world):
    group = dist.new_group(timeout=datetime.timedelta(seconds=PAUSE + 3))
    others = dist.new_group()
    if world.rank == 0:
        works = [dist.barrier(each, async_op=True) for each in (None, group)]
        futures = [work.get_future() for work in works]
        # Delays the error on its way to the waiter, unseen and with no frame, as a busy host does.
        attach = inspect.getclosurevars(futures[1].add_done_callback).nonlocals["original"]
        attach(futures[1], functools.partial(next, map(time.sleep, [PAUSE])))
        with pytest.raises(RuntimeError, match="Timed out"):
            torch.futures.wait_all(futures)
        dist.barrier(others)
        works[0].wait()
    else:
        dist.barrier(others)
        dist.barrier()


def test_bounded_by_the_wait(world):
    group = dist.new_group()
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="imed out"):
            dist.irecv(torch.ones(1), 1, group).wait(datetime.timedelta(seconds=PAUSE))
    dist.barrier()


def test_bounded_by_a_monitored_barrier(world):
    group = dist.new_group()
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="failed to pass"):
            dist.monitored_barrier(group, datetime.timedelta(seconds=PAUSE))
    dist.barrier()


def test_a_peer_sets_the_key_late(world):
    store = dist.FileStore(str(world.tmp_path / "store"))
    if world.rank == 1:
        time.sleep(PAUSE)
        store.set("ready", "yes")
    store.wait(["ready"])
    dist.barrier()


def test_a_child_process_sets_the_key(world):
    def set_late():
        time.sleep(PAUSE)
        dist.FileStore(path).set("ready", "yes")

    path = str(world.tmp_path / "store")
    store, child = (
        dist.FileStore(path),
        multiprocessing.get_context("fork").Process(target=set_late),
    )
    if world.rank == 1:
        child.start()
    store.wait(["ready"])
    dist.barrier()
    if world.rank == 1:
        child.join()


def test_bounded_by_the_store(world):
    store = dist.FileStore(str(world.tmp_path / "store"))
    with pytest.raises(RuntimeError, match="timeout"):
        store.wait(["never"], datetime.timedelta(seconds=PAUSE))
