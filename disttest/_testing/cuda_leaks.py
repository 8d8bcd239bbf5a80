"""Checks that a piece of code leaves the allocated GPU memory as it found it."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterator

import torch

from disttest._torch import cuda

# NCCL's watchdog looks ten times a second for calls that have ended, and only then frees theirs.
_WATCHDOG_ROUND = 0.1
_MOST_ROUNDS = 10


def _allocated_bytes() -> list[int]:
    gc.collect()
    return [torch.cuda.memory_allocated(device) for device in range(torch.cuda.device_count())]


def _start_cuda() -> None:
    """Makes the allocations that torch makes once and keeps, so that they are no leak."""
    # Only on the rank's own device: a context on each would cost every rank memory on all of them.
    # The generator's state is put back, so that a test draws the same numbers with the check on.
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        weights = torch.randn(2, 2, device="cuda", requires_grad=True)
    # cuBLAS keeps a workspace for each thread, and backward has a thread of its own.
    with torch.enable_grad():
        torch.addmm(weights[0], weights, weights).mm(weights).sum().backward()


@contextlib.contextmanager
def no_cuda_leaks(name: str) -> Iterator[None]:
    if torch.cuda.is_available():
        _start_cuda()
    had_nccl = cuda.await_nccl_watchdogs()
    before = _allocated_bytes()
    yield
    has_nccl = bool(cuda.await_nccl_watchdogs() or had_nccl)
    changes = _changes(before, has_nccl)
    for _ in range(_MOST_ROUNDS if has_nccl else 0):
        if changes:
            time.sleep(_WATCHDOG_ROUND)
            changes = _changes(before, has_nccl)
    if changes:
        raise AssertionError(f"{name} leaked CUDA memory: {', '.join(changes)}")


def _changes(before: list[int], has_nccl: bool) -> list[str]:
    """NCCL may keep an earlier call's tensors until the next call, so a drop proves nothing."""
    return [
        f"{new - old} bytes on device {device}"
        for device, (old, new) in enumerate(zip(before, _allocated_bytes(), strict=True))
        if new > old or (new < old and not has_nccl)
    ]
