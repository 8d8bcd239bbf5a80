"""Ranks that do not heed disttest, and so must be killed."""

import ctypes
import os
import signal
import threading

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


@pytest.mark.distributed(timeout=60)
def test_cannot_be_cancelled(world):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    dist.barrier()
    assert world.rank
    threading.Event().wait()
