"""A collective whose result cannot be written, at each point of a test's life. None may pass."""

import atexit
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.distributed(world_size=2, fresh=True)


def gather_without_memory():
    # nccl_sim splits what has arrived, to copy it to the outputs.
    with mock.patch.object(torch.Tensor, "split", side_effect=MemoryError):
        dist.all_gather([torch.zeros(3) for _ in range(2)], torch.ones(3))


@pytest.fixture
def late():
    yield
    gather_without_memory()


@pytest.fixture(scope="session")
def wide():
    yield
    gather_without_memory()


def test_in_the_call():
    gather_without_memory()


def test_in_a_teardown(late):
    pass


def test_in_a_wide_teardown(wide):
    pass


def test_in_an_exit_handler():
    atexit.register(gather_without_memory)
