"""assert_replicas_equal and assert_matches_reference, at world size 3. Each rank checks itself."""

import contextlib
import copy

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel

from disttest import assert_matches_reference, assert_replicas_equal

pytestmark = pytest.mark.distributed(world_size=3, seed_per_rank=False)


@contextlib.contextmanager
def fails_alike(pattern):
    with pytest.raises(AssertionError, match=pattern) as caught:
        yield
    dist.all_gather_object(messages := [None] * 3, str(caught.value))
    assert len(set(messages)) == 1


def network():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def with_tensor_parallelism(model):
    plan = {"0": tensor_parallel.ColwiseParallel(), "2": tensor_parallel.RowwiseParallel()}
    return tensor_parallel.parallelize_module(model, init_device_mesh("cpu", (3,)), plan)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": fully_shard,
    "tensor": with_tensor_parallelism,
    "compiled": lambda model: torch.compile(
        nn.parallel.DistributedDataParallel(model), backend="eager"
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model_matches_until_its_loss_is_scaled(wrapper):
    reference, batch = network(), torch.randn(4, 6)
    model = WRAPPERS[wrapper](copy.deepcopy(reference))
    for each in (model, reference):
        each(batch).square().mean().backward()
    assert_matches_reference(model, reference)
    assert_replicas_equal(model)
    (2 * model(batch).square().mean()).backward()
    with fails_alike(r"gradient of 0\.weight differs on every rank: .* 3 times .* the world size"):
        assert_matches_reference(model, reference)


def test_tolerances_and_missing_gradients(world):
    reference = network()
    model = copy.deepcopy(reference)
    model[2].bias.data[4] += 0.01 * (world.rank == 1)
    with fails_alike(r"parameter 2\.bias differs on rank 1: by up to 0\.01, at \[4\]"):
        assert_matches_reference(model, reference)
    assert_matches_reference(model, reference, rtol=0, atol=0.1)
    reference(torch.ones(6)).sum().backward()
    with fails_alike("gradient of 0.weight .* there is none, but the reference has one"):
        assert_matches_reference(model, reference, rtol=0, atol=0.1)


def test_nan_matches_no_reference():
    reference = network()
    model = copy.deepcopy(reference)
    model[0].bias.data[0] = torch.nan
    with fails_alike("0.bias"):
        assert_matches_reference(model, reference)


def test_the_odd_rank_of_a_container_is_named(world):
    state = {"step": 3, "moments": [torch.ones(2), numpy.ones(2)], "loss": float("nan")}
    assert_replicas_equal(state)
    state["moments"][0][1] += 1e-6 * (world.rank == 0)
    with fails_alike(r"\['moments'\]\[0\] differs on rank 0"):
        assert_replicas_equal(state)
    with fails_alike(r"\['extra'\] differs on rank 2"):
        assert_replicas_equal({"extra": 1} if world.rank == 2 else {})


def test_an_optimizer_is_compared_by_settings_and_state(world):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    assert_replicas_equal(optimizer)
    optimizer.state[model[0].bias]["exp_avg"] *= 1 + (world.rank == 1)
    with fails_alike("exp_avg.* differs on rank 1"):
        assert_replicas_equal(optimizer)


def test_a_dtensor_is_compared_only_where_it_is_replicated(world):
    mesh, local = init_device_mesh("cpu", (3,)), torch.full((2,), float(world.rank == 2))
    assert_replicas_equal(DTensor.from_local(local, mesh, [Shard(0)]))
    with fails_alike("differs on rank 2"):
        assert_replicas_equal(DTensor.from_local(local, mesh, [Replicate()], run_check=False))


def test_only_the_members_of_a_group_are_compared(world):
    assert_replicas_equal(torch.tensor(world.rank == 1), dist.new_group([0, 2]))
