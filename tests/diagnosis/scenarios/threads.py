"""Hangs beside threads, and legal programs that look like them. At world size 2."""

import asyncio
import concurrent.futures
import logging.handlers
import queue
import sched
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

pytestmark = pytest.mark.distributed(timeout=200)
PAUSE = 2


def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True, name="helper")
    thread.start()
    return thread


def beat(beats):
    while True:
        beats.append(time.time())
        time.sleep(0.05)


def serve(jobs):
    while True:
        jobs.get()()


def run_loop():
    loop = asyncio.new_event_loop()
    start(loop.run_forever)
    return loop


def idle_pool():
    pool = concurrent.futures.ThreadPoolExecutor()
    pool.submit(dist.barrier).result()
    return pool


SERVICES = {
    "logging": lambda: logging.handlers.QueueListener(queue.Queue()).start(),
    "heartbeat": lambda: start(beat, []),
    "server": lambda: start(socket.create_server(("127.0.0.1", 0)).accept),
    "worker": lambda: start(serve, queue.Queue()),
    "loop": run_loop,
    "pool": idle_pool,
}
KEPT = []


@pytest.mark.parametrize("service", SERVICES)
def test_deadlock_beside(world, service):
    KEPT.append(SERVICES[service]())
    if world.rank == 0:
        dist.barrier()  # here


def test_deadlock_in_a_thread(world):
    if world.rank == 0:
        start(lambda: dist.barrier()).join()  # here


def test_async_save_on_one_rank(world):
    if world.rank == 0:
        dcp.async_save({"x": torch.ones(1)}, checkpoint_id=world.tmp_path).result()  # here


def test_unmatched_beside_an_idle_thread(world):
    start(beat, [])
    if world.rank == 0:
        KEPT.append(dist.isend(torch.ones(1), 1))  # here


def test_mismatch_beside_a_thread_that_never_rests(world):
    def reduce_for_ever(group):
        while True:
            dist.all_reduce(torch.ones(1), group=group)

    start(reduce_for_ever, dist.new_group())
    dist.barrier() if world.rank else dist.broadcast(torch.ones(1), 1)  # here


@pytest.mark.distributed(timeout=9)
def test_cannot_be_sure(world):
    if world.rank == 0:
        dist.barrier()  # here
    else:
        start(lambda: (time.sleep(3600), dist.barrier()))


@pytest.mark.distributed(timeout=2)
def test_only_slow(world):
    while world.rank == 1:
        torch.ones(100, 100).mm(torch.ones(100, 100))
    dist.barrier()


def later(action):
    time.sleep(PAUSE)
    action()


def through_a_queue(send):
    jobs = queue.Queue()
    start(serve, jobs)
    start(later, lambda: jobs.put(send))


def through_an_event(send):
    go = threading.Event()
    start(lambda: (go.wait(), send()))
    threading.Timer(PAUSE, go.set).start()


def through_a_scheduler(send):
    scheduler = sched.scheduler()
    scheduler.enter(PAUSE, 0, send)
    start(scheduler.run)


def through_a_loop(send):
    loop = run_loop()
    loop.call_soon_threadsafe(loop.call_later, PAUSE, send)


def through_a_socket(send):
    near, far = socket.socketpair()
    start(lambda: (near.recv(1), send()))
    start(later, lambda: far.send(b"x"))


def through_a_name(send):
    KEPT[:] = [type("Sender", (), {"on_done": staticmethod(send)})()]
    start(later, lambda: getattr(KEPT[0], "on_" + "done")())


WAYS = [
    through_a_queue,
    through_an_event,
    through_a_scheduler,
    through_a_loop,
    through_a_socket,
    through_a_name,
]


@pytest.mark.parametrize("way", WAYS)
def test_legal_a_thread_sends_later(world, way):
    way(lambda: dist.send(torch.ones(1), 1 - world.rank))
    dist.recv(torch.ones(1), 1 - world.rank)
    dist.barrier()


def test_legal_a_timer_wakes_the_main_thread(world):
    if world.rank == 1:
        go = threading.Event()
        threading.Timer(PAUSE, go.set).start()
        go.wait()
    dist.barrier()


def test_legal_the_main_thread_gives_up_on_its_helper(world):
    other = dist.new_group()
    if world.rank == 0:
        helper = start(dist.barrier, other)
        helper.join(PAUSE)
        dist.barrier()
        helper.join()
    else:
        dist.barrier()
        dist.barrier(other)


def test_legal_async_save(world):
    if world.rank == 1:
        time.sleep(PAUSE)
    dcp.async_save({"x": torch.ones(1)}, checkpoint_id=world.tmp_path).result()
