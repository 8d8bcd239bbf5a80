"""Programs that pass on gloo, but may hang or go wrong on NCCL. Marked lines must be named."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp

pytestmark = pytest.mark.distributed(world_size=2)
# Too large for NCCL's buffers, so that on a GPU these do hang.
COUNT = 1 << 23


def message(world):
    return torch.ones(COUNT if world.device.type == "cuda" else 4, device=world.device)


def wait_for(*works):
    for work in works:
        work.wait()


def warm(world, *groups):
    for group in (None, *groups):
        dist.all_reduce(message(world), group=group)
    (dist.recv if world.rank else dist.send)(message(world), 1 - world.rank)


def test_unbatched_exchange(world):
    warm(world)
    sending = dist.isend(message(world), 1 - world.rank)  # here
    wait_for(sending, dist.irecv(message(world), 1 - world.rank))  # there


@pytest.mark.distributed(world_size=3)
def test_unbatched_ring(world):
    sending = dist.isend(message(world), (world.rank + 1) % 3)  # here
    wait_for(sending, dist.irecv(message(world), (world.rank - 1) % 3))  # there


def test_batches_in_opposite_orders(world):
    warm(world)
    first = dist.batch_isend_irecv([P2POp(dist.isend, message(world), 1 - world.rank)])  # here
    second = dist.batch_isend_irecv([P2POp(dist.irecv, message(world), 1 - world.rank)])  # there
    wait_for(*first, *second)


def test_half_batched(world):
    warm(world)
    if world.rank == 0:
        dist.send(message(world), 1)  # here
    else:
        wait_for(*dist.batch_isend_irecv([P2POp(dist.irecv, message(world), 0)]))  # there


@pytest.mark.distributed(world_size=3)
def test_first_batch_without_a_member(world):
    if world.rank < 2:
        operation = P2POp(dist.irecv if world.rank else dist.isend, message(world), 1 - world.rank)
        wait_for(*dist.batch_isend_irecv([operation]))  # here


def test_groups_in_opposite_orders(world):
    groups = [dist.new_group(), dist.new_group()]
    warm(world, *groups)
    first = dist.all_reduce(message(world), group=groups[world.rank], async_op=True)  # here
    second = dist.all_reduce(message(world), group=groups[~world.rank], async_op=True)  # there
    wait_for(first, second)


def test_tags_out_of_order(world):
    if world.rank == 0:
        wait_for(*[dist.isend(message(world), 1, tag=tag) for tag in (1, 2)])  # there
    else:
        for tag in (2, 1):
            dist.recv(message(world), 0, tag=tag)  # here


def test_transposed_on_one_side(world):
    square = torch.ones(2, 2, device=world.device)
    if world.rank == 0:
        dist.send(square.T, 1)  # here
    else:
        dist.recv(square, 0)


def test_buffer_used_in_flight(world):
    work = dist.all_reduce(tensor := message(world), async_op=True)  # there
    tensor.sum()  # here
    work.wait()


def test_blocking_sends(world):
    dist.send(message(world), 1 - world.rank)  # here
    dist.recv(message(world), 1 - world.rank)


@pytest.mark.distributed(backend="nccl_sim")
def test_early_in_a_long_test(world):
    sending = dist.isend(message(world), 1 - world.rank)  # here
    wait_for(sending, dist.irecv(message(world), 1 - world.rank))  # there
    for _ in range(5000):
        dist.all_reduce(message(world))
    time.sleep(1000)
