"""Programs on backends that disttest does not know, and calls that newer torches have."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

on = pytest.mark.distributed
pytestmark = on(world_size=2, backend="gloo")
newer = pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch lacks it")


@on(backend="for_xpu")
def test_legal_device(world):
    assert world.device == torch.device("xpu", world.rank)
    assert torch.xpu.current_device() == world.rank


@on(backend=["for_mtia", "for_cuda"])
def test_absent_device():
    raise AssertionError("it must not run on the CPU")


@on(backend="for_cpu")
@pytest.mark.filterwarnings("error::disttest.CollectiveWarning")
def test_legal_if_the_backend_keeps_an_order():
    dist.broadcast(tensor := torch.ones(2), 0, async_op=True)
    dist.broadcast(tensor, 0, async_op=True).wait()
    dist.barrier()
    tensor.sum()


@on(backend="for_cpu")
def test_race_on_any_backend():
    work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
    tensor.sum()  # here
    work.wait()


def test_cpu_tensor_on_nccl():
    dist.all_reduce(torch.ones(2), group=dist.new_group(backend="nccl-legacy"))  # here


def test_legal_cpu_tensor_beside_nccl():
    dist.all_reduce(torch.ones(2), group=dist.new_group(backend="cpu:gloo,cuda:nccl-legacy"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["all_gather_single", "all_gather_into_tensor"])
def test_name(world, name):
    if world.rank == 0:
        getattr(dist, name)(torch.zeros(4), torch.ones(2))  # here


@newer
def test_new_method_of_a_backend(world):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    tensor = torch.ones(2, dtype=torch.int32 if world.rank else torch.float32)
    backend.all_gather_single(tensor.repeat(2), tensor).wait()  # here


@newer
@on(backend="dry_run")
def test_wait_tensors(world):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if world.rank else 1]:
        functional.wait_tensors([functional.all_reduce(torch.ones(2), "sum", group).elem])  # here
