"""The checks that need a GPU's memory."""

import pytest
import torch
import torch.distributed as dist

import disttest

case = disttest.TestCase()


def test_a_leak_is_found(world):
    kept = []
    with pytest.raises(AssertionError, match="512 bytes"), case.assertLeaksNoCudaTensors("test"):
        kept.append(torch.ones(128, device=world.device))


@pytest.mark.filterwarnings("error")
def test_what_the_backend_still_holds_is_no_leak(world):
    dist.barrier()
    with case.assertLeaksNoCudaTensors("test"):
        dist.all_reduce(torch.ones(1024, device=world.device))
        dist.all_reduce(torch.ones(1024, device=world.device), async_op=True).wait()


def test_a_buffer_may_be_used_after_a_wait(world):
    dist.all_reduce(tensor := torch.ones(4, device=world.device), async_op=True).wait()
    assert tensor.sum() == 4 * world.size


@pytest.mark.parametrize("finding", ["BufferRace"])
def test_race(world, finding):
    work = dist.all_reduce(tensor := torch.ones(4, device=world.device), async_op=True)
    tensor.sum()
    work.wait()
