"""Tests that time disttest from the inside. Rank 0 writes each reading to the file READINGS."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def note(value: float) -> None:
    if dist.get_rank() == 0:
        with open(os.environ["READINGS"], "a", encoding="utf-8") as file:
            print(value, file=file)


def empty(number: int) -> None:
    pass


def fails(number: int) -> None:
    note(time.monotonic())
    assert dist.get_rank() != 0
    dist.barrier()


def deadlocks(number: int) -> None:
    note(time.monotonic())
    if dist.get_rank() != 0:
        dist.barrier()


def many_collectives(number: int) -> None:
    note(time.monotonic())
    tensor = torch.zeros(4)
    for _ in range(1000):
        dist.all_reduce(tensor)


def _training_steps(overlaps: bool) -> None:
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    model = layers if overlaps else torch.nn.parallel.DistributedDataParallel(layers)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(64, 256)
    statistic = torch.zeros(65_536)
    note(time.monotonic())
    for _ in range(50):
        work = dist.all_reduce(statistic, async_op=True) if overlaps else None
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if work is not None:
            work.wait()
    note(time.monotonic())


def ddp_steps(number: int) -> None:
    _training_steps(overlaps=False)


def steps_with_a_call_in_flight(number: int) -> None:
    _training_steps(overlaps=True)


def _epoch(layers: torch.nn.Module, rows: torch.Tensor, batch_size: int) -> Iterator[None]:
    """Pauses after each step."""
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for batch in DataLoader(rows, batch_size, sampler=DistributedSampler(rows)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield


def large_model_steps(number: int) -> None:
    """10 million parameters, and as little work as a step can have. Notes the CPU time."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(40)))
    for _ in _epoch(layers, torch.randn(2 * 8 * 21, 500), 8):
        note(time.process_time())


def many_steps(number: int) -> None:
    """Notes the peak memory of the rank and of the controller, twice."""
    steps = int(os.environ["STEPS"])
    for step, _ in enumerate(_epoch(torch.nn.Linear(2, 2), torch.randn(2 * steps, 2), 1), 1):
        if step in (steps // 5, steps):
            note(peak_memory(os.getpid()))
            note(peak_memory(controller().pid))


def peak_memory(pid: int) -> float:
    """In MiB."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def controller() -> Any:
    import psutil

    return psutil.Process().parent().parent()


def fails_after_calls(number: int) -> None:
    tensor = torch.zeros(1)
    for _ in range(0 if number else int(os.environ["CALLS"])):
        dist.all_reduce(tensor)
    note(time.monotonic())
    note(peak_memory(controller().pid))
    assert number


def unwaited_calls(number: int) -> None:
    note(sum(controller().cpu_times()[:2]))
    for _ in range(0 if number else int(os.environ["CALLS"])):
        dist.all_reduce(torch.zeros(1), async_op=True)
    dist.barrier()


@pytest.mark.distributed(fresh=True)
def ddp(number: int) -> None:
    before = len(sys.modules)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(1, 2)).sum().backward()
    note(len(sys.modules) - before)


@pytest.mark.distributed(fresh=True)
def fsdp2(number: int) -> None:
    before = len(sys.modules)
    from torch.distributed.fsdp import fully_shard

    fully_shard(torch.nn.Linear(2, 2))(torch.ones(1, 2)).sum().backward()
    note(len(sys.modules) - before)


# Only the probe that was asked for is collected, or the others would count as its cost.
_copies = pytest.mark.parametrize("number", range(int(os.environ["COUNT"])))
test = _copies(globals()[os.environ["PROBE"]])
