"""Checks that a piece of code leaves the allocated GPU memory as it found it."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch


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
    before = _allocated_bytes()
    yield
    changes = [
        f"{new - old} bytes on device {device}"
        for device, (old, new) in enumerate(zip(before, _allocated_bytes(), strict=True))
        if new != old
    ]
    if changes:
        raise AssertionError(f"{name} leaked CUDA memory: {', '.join(changes)}")
