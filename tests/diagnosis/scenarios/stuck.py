"""Hangs that only the timeout can end."""

import ctypes
import os
import signal

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.distributed(timeout=2)


def test_holds_the_gil(world):
    if world.rank == 1:
        ctypes.PyDLL(None).sleep(3600)  # here
    dist.barrier()  # others


def test_is_stopped(world):
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # here
    dist.barrier()  # others


def test_blocks_signals(world):
    if world.rank == 1:
        signal.signal(signal.SIGRTMIN + 7, signal.SIG_IGN)
        ctypes.PyDLL(None).sleep(3600)
    dist.barrier()
