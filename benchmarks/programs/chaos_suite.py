"""Random programs of collectives, each healthy or with one fault. The seed decides everything."""

import ctypes
import logging.handlers
import operator
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import installed_library
import pytest
import torch
import torch.distributed as dist
from chaos_plan import STEPS, Trial, trials

from disttest import World

HANG_TIMEOUT = 5


def all_reduce(world: World, count: int) -> None:
    tensor = torch.ones(count)
    dist.all_reduce(tensor)
    assert tensor[-1] == world.size


def broadcast(world: World, count: int) -> None:
    tensor = torch.full((count,), world.rank)
    dist.broadcast(tensor, src=count % world.size)
    assert tensor[-1] == count % world.size


def ring(world: World, count: int) -> None:
    sending = dist.isend(torch.ones(count), (world.rank + 1) % world.size)
    dist.recv(torch.empty(count), (world.rank - 1) % world.size)
    sending.wait()


def overlapped(world: World, count: int) -> None:
    for handle in [dist.all_reduce(torch.ones(count), async_op=True) for _ in range(3)]:
        handle.wait()


def in_a_thread(world: World, count: int) -> None:
    thread = threading.Thread(target=dist.all_reduce, args=[torch.ones(count)])
    thread.start()
    thread.join()


def in_a_new_group(world: World, count: int) -> None:
    dist.barrier(dist.new_group())


def start_company(trial: Trial, world: World) -> threading.Thread | None:
    """Returns the thread if it is one to join."""
    if trial.company == "idle" and not KEPT_IDLE:
        KEPT_IDLE.append(logging.handlers.QueueListener(queue.Queue()))
        KEPT_IDLE[0].start()
        threading.Thread(target=installed_library.poll_for_ever, daemon=True).start()
    if trial.company != "working":
        return None

    def work() -> None:
        end = time.monotonic() + (trial.pause if world.rank == trial.rank else 0)
        while time.monotonic() < end:
            torch.ones(1000).sum()
        if trial.fault is None:
            dist.barrier(group)

    group = dist.new_group() if trial.fault is None else None
    thread = threading.Thread(target=work)
    thread.start()
    return thread


def strike(fault: str, world: World, call: Callable[..., object]) -> None:
    """Takes the place of the all_reduce of 64 float32 ones that the other ranks call."""
    match fault:
        case "raise":
            raise ValueError("injected")
        case "segfault":
            ctypes.string_at(0)
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sigstop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "os_exit":
            os._exit(0)
        case "sys_exit":
            sys.exit(0)
        case "skip":
            pytest.skip("injected")
        case "hang":
            time.sleep(3600)
        case "operation":
            call(dist.all_gather, [torch.ones(64) for _ in range(world.size)], torch.ones(64))
        case "count":
            call(dist.all_reduce, torch.ones(32))
        case "dtype":
            call(dist.all_reduce, torch.ones(64, dtype=torch.int32))
        case "reduce_op":
            call(dist.all_reduce, torch.ones(64), dist.ReduceOp.MAX)
        case "recv":
            call(dist.recv, torch.ones(1), tag=5)
        case "stray_send":
            call(dist.all_reduce, torch.ones(64))
            KEPT.append(dist.isend(torch.ones(1), (world.rank + 1) % world.size, tag=5))


KEPT: list[object] = []
KEPT_IDLE: list[logging.handlers.QueueListener] = []


def _parameter(trial: Trial) -> object:
    timeout = HANG_TIMEOUT if trial.fault in ("hang", "sigstop") else 120
    mark = pytest.mark.distributed(world_size=trial.size, timeout=timeout)
    return pytest.param(trial, id=str(trial.number), marks=mark)


@pytest.mark.parametrize(
    "trial", list(map(_parameter, trials(int(os.environ["SEED"]), int(os.environ["FAULTS"]))))
)
def test(world: World, trial: Trial) -> None:
    chance = random.Random(trial.seed)
    is_victim = trial.fault is not None and world.rank == trial.rank
    if is_victim:
        subprocess.run(["sh", "-c", "sleep 3600 &"], check=True)
    call = installed_library.call if trial.behind_library else operator.call
    if (worker := start_company(trial, world)) and chance.random() < 0.5:
        worker.join()  # The other ranks then wait for a call that only a thread can make.
    for step in range(STEPS):
        operations = (all_reduce, broadcast, ring, overlapped, in_a_thread, in_a_new_group)
        operation = chance.choices(operations, (5, 5, 5, 3, 1, 0.2))[0]
        count = chance.choices((1, 64, 4096, 2**20), (8, 8, 8, 1))[0] + step
        if step == trial.moment:
            if world.rank == trial.rank:
                time.sleep(trial.pause)
            if is_victim and trial.fault == "return":
                return
            if is_victim:
                strike(trial.fault, world, call)
            else:
                call(dist.all_reduce, torch.ones(64))
        call(operation, world, count)
    if worker:
        worker.join()
