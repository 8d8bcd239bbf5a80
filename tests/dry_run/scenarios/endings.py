"""Ranks that end in unusual ways, and tests that use the marker's other arguments."""

import atexit
import os
import signal
import subprocess
import sys
import threading
import unittest

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import disttest


@pytest.mark.distributed(timeout=3, world_size=64)
def test_hangs_by_itself(world):
    if world.rank == 1:
        threading.Event().wait()  # here


def test_crashes(world):
    dist.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSEGV)  # here


@pytest.mark.distributed(world_size=4096)
def test_all_raise(world):
    raise KeyError("everywhere")  # here


def test_exit_handler_calls_alone(world):
    if world.rank == 1:
        atexit.register(lambda: dist.barrier())  # here


def test_exit_handler_hides_the_calls(world):
    atexit.register(os._exit, 0)


@pytest.fixture
def failing_teardown(world):
    yield
    assert world.rank != 1  # here


def test_teardown_fails(failing_teardown):
    pass


def test_all_skip(world):
    pytest.skip("not today")


@pytest.mark.xfail(raises=KeyError, strict=True)
def test_expected_exception(world):
    if world.rank == 1:
        raise KeyError
    dist.barrier()


@pytest.mark.xfail(strict=True)
def test_unexpected_pass(world):
    dist.barrier()


@pytest.mark.distributed(phases=[2, 3])
def test_second_phase_deadlocks(world):
    if world.rank != 2:
        dist.barrier()


def test_legal_with_warnings(world):
    dist.all_reduce(torch.ones((2, 3) if world.rank else (3, 2)), async_op=True)
    if world.rank == 0:
        dist.new_group([0])


@pytest.mark.distributed(world_size=4, nodes=2)
def test_legal_mesh_by_node(world):
    assert (world.node, world.local_rank) == divmod(world.rank, 2)
    assert os.environ["LOCAL_RANK"] == str(world.local_rank)
    mesh = init_device_mesh("cpu", (world.nodes, world.local_size))
    dist.barrier(mesh.get_group(1))


@pytest.mark.distributed(world_size=4, nodes=2)
def test_local_rank_taken_for_rank(world):
    dist.broadcast(torch.ones(1), src=world.rank - world.local_rank)  # here


def test_order_of_a_set(world):
    for name in {f"layer {number}" for number in range(12)}:
        dist.all_reduce(torch.ones(int(name.split()[1]) + 1))  # here


if os.environ.get("RANK") != "1":

    def test_unknown_to_rank_1(world):
        pass


@unittest.skipUnless(os.environ.get("KILL_LANE"), "it ends the run")
def test_kills_its_lane(world):
    os.kill(os.getppid(), signal.SIGKILL)
    threading.Event().wait()


class TestAsCase(disttest.DistTestCase):
    def test_legal_subtests(self):
        for count in (1, 2):
            with self.subTest(count=count):
                dist.all_reduce(torch.ones(count))

    def test_needs_value(self):
        dist.all_reduce(x := torch.ones(1))
        self.assertEqual(x, torch.full([1], 2.0))  # here


@unittest.skipUnless(os.environ.get("READY"), "only for the test of Ctrl-C")
@pytest.mark.distributed(world_size=64)
def test_lingers(world):
    subprocess.Popen(
        [sys.executable, "-c", "import signal; signal.pause()"], start_new_session=True
    )
    if world.rank == 5:
        with open(os.environ["READY"], "w"):
            pass
        threading.Event().wait()  # here
