"""Calls with channels_last tensors. NCCL moves memory as it lies, and so may scramble them."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

pytestmark = pytest.mark.distributed(world_size=2)


def image(world, value, is_last, count=1):
    """Each image of the batch has the next value."""
    ramp = torch.arange(8.0, device=world.device).view(1, 2, 2, 2)
    batch = torch.cat([ramp + 10 * (value + at) for at in range(count)])
    return batch.contiguous(memory_format=torch.channels_last) if is_last else batch


def send(world, given, taken):
    if world.rank == 0:
        dist.send(image(world, 1, given), 1)
    else:
        dist.recv(output := image(world, 0, taken), 0)
        assert output.equal(image(world, 1, False))


def all_gather_into_tensor(world, given, taken):
    dist.all_gather_into_tensor(
        output := image(world, 5, taken, 2), image(world, world.rank, given)
    )
    assert output.equal(image(world, 0, False, 2))


def reduce_scatter_tensor(world, given, taken):
    dist.reduce_scatter_tensor(output := image(world, 5, taken), image(world, 0, given, 2))
    assert output.equal(2 * image(world, world.rank, False))


def all_to_all_single(world, given, taken):
    dist.all_to_all_single(output := image(world, 5, taken, 2), image(world, world.rank, given, 2))
    assert output.equal(image(world, world.rank, False, 2))


def all_to_all(world, given, taken):
    outputs = [image(world, 5, taken) for _ in range(2)]
    dist.all_to_all(outputs, [image(world, world.rank, given)] * 2)
    assert torch.cat(outputs).equal(image(world, 0, False, 2))


def gather(world, given, taken):
    outputs = [image(world, 5, taken) for _ in range(2)] if world.rank == 0 else None
    dist.gather(image(world, world.rank, given), outputs, 0)
    assert world.rank or torch.cat(outputs).equal(image(world, 0, False, 2))


def scatter(world, given, taken):
    inputs = [image(world, at, given) for at in range(2)] if world.rank == 0 else None
    dist.scatter(output := image(world, 5, taken), inputs, 0)
    assert output.equal(image(world, world.rank, False))


def all_reduce_coalesced(world, given, taken):
    tensors = [image(world, 0, False), image(world, 1, taken if world.rank else given)]
    dist.all_reduce_coalesced(tensors)
    assert torch.cat(tensors).equal(2 * image(world, 0, False, 2))


CALLS = [
    *(send, all_gather_into_tensor, reduce_scatter_tensor, all_to_all_single, all_to_all),
    *(gather, scatter, all_reduce_coalesced),
]


@pytest.mark.parametrize("call", CALLS)
def test_scrambled(world, call):
    call(world, given=True, taken=False)  # here


@pytest.mark.parametrize("call", CALLS)
def test_alike_on_both_sides(world, call):
    call(world, given=True, taken=True)


def test_scrambled_by_nccl2_alone(world):
    outputs = [image(world, 5, False) for _ in range(2)]
    dist.all_gather(outputs, image(world, world.rank, True))  # here
    assert torch.cat(outputs).equal(image(world, 0, False, 2))


def test_unwritten_by_the_old_backend_alone(world):
    inputs = [image(world, at, True) for at in range(2)]
    dist.reduce_scatter(output := image(world, 5, True), inputs)  # here
    assert output.equal(2 * image(world, world.rank, False))


def test_refused_by_nccl2_alone(world):
    square = torch.arange(4.0, device=world.device).view(2, 2)
    tensor = (square * (1 - world.rank)).T
    (dist.recv if world.rank else dist.send)(tensor, 1 - world.rank)  # here
    assert tensor.equal(square.T)


def test_refused_by_the_old_backend_alone(world):
    outputs = [[image(world, 5, False), image(world, 5, True)] for _ in range(2)]
    given = [image(world, 2 * world.rank, False), image(world, 2 * world.rank + 1, True)]
    dist.all_gather_coalesced(outputs, given)  # here
    assert torch.cat([*outputs[0], *outputs[1]]).equal(image(world, 0, False, 4))


def test_premul_sum_of_bfloat16(world):
    tensor = torch.ones(2, dtype=torch.bfloat16, device=world.device)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.5))  # here
    assert tensor.tolist() == [1, 1]


@pytest.mark.distributed(world_size=3)
def test_alike_between_two_of_three_ranks(world):
    def is_last(peer):
        return {world.rank, peer} == {0, 1}

    outputs = [image(world, 5, is_last(peer)) for peer in range(3)]
    dist.all_to_all(outputs, [image(world, world.rank, is_last(peer)) for peer in range(3)])
    assert torch.cat(outputs).equal(image(world, 0, False, 3))
    slots = [image(world, 5, peer == 1) for peer in range(3)] if world.rank == 0 else None
    dist.gather(image(world, world.rank, world.rank < 2), slots, 0)
    assert world.rank or torch.cat(slots).equal(image(world, 0, False, 3))


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch lacks it")
def test_gather_single(world):
    whole = image(world, 5, True, 2) if world.rank == 0 else None
    dist.gather_single(image(world, world.rank, True), whole, 0)
    assert world.rank or whole.equal(image(world, 0, False, 2))


def test_alike_in_a_functional_collective(world):
    whole = functional.all_gather_tensor(image(world, world.rank, True), 0, dist.group.WORLD)
    assert whole.equal(image(world, 0, False, 2))
