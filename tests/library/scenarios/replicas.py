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


def split_by_hand(reference, rank):
    """A fused QKV by its columns, with a bias of zeros, and the next layer by its rows."""
    model = copy.deepcopy(reference)
    for layer, name, dim, blocks in ((0, "weight", 0, 3), (0, "bias", 0, 3), (1, "weight", 1, 1)):
        whole = getattr(reference[layer], name)
        values, gradient = (
            torch.cat([block.chunk(3, dim)[rank] for block in each.chunk(blocks)])
            for each in (whole.detach(), whole.grad)
        )
        setattr(model[layer], name, nn.Parameter(values))
        getattr(model[layer], name).grad = gradient
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_plain_shards_are_placed_by_their_values(world, dtype):
    reference = nn.Sequential(nn.Linear(6, 18), nn.Linear(18, 6, bias=False)).to(dtype)
    nn.init.zeros_(reference[0].bias)
    reference(torch.randn(4, 6, dtype=dtype)).square().sum().backward()
    assert_matches_reference(model := split_by_hand(reference, world.rank), reference)
    model[0].bias.grad *= 3
    with fails_alike(r"gradient of 0\.bias differs on every rank: by up to"):
        assert_matches_reference(model, reference)
    model[1].weight.data[2, 1] += 0.03 * (world.rank == 2)
    with fails_alike(r"parameter 1\.weight differs on rank 2: by up to 0\.0\d+, at \[2, 1\]"):
        assert_matches_reference(model, reference)
    nn.init.normal_(model[0].weight)
    with fails_alike(r"0\.weight .* no shard of the reference's \[18, 6\] has its values"):
        assert_matches_reference(model, reference)
    with fails_alike(r"parameter 0\.weight .* no rank has 6 of the reference's 18 slices"):
        assert_matches_reference(split_by_hand(reference, min(1, world.rank)), reference)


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


def test_what_ddp_ignores_is_left_out(world):
    module = network()
    module.register_buffer("load", torch.tensor(world.rank))
    nn.init.constant_(module[2].weight, world.rank)
    wrap = nn.parallel.DistributedDataParallel
    wrap._set_params_and_buffers_to_ignore_for_model(module, ["2.weight", "load"])
    model = wrap(module)
    model(torch.ones(6)).sum().backward()
    assert_replicas_equal(model)
    module[2].bias.grad += world.rank == 1
    with fails_alike(r"gradient of 2\.bias differs on rank 1"):
        assert_replicas_equal(model)
