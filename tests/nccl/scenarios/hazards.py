"""Programs that pass on gloo, but may hang or go wrong on NCCL. Marked lines must be named."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp

pytestmark = pytest.mark.distributed(world_size=2)
# Too large for NCCL's buffers, so that on a GPU these do hang.
COUNT = 1 << 25
before_2_15 = pytest.mark.skipif(torch.__version__ >= "2.15", reason="communicators come at once")


def message(world):
    return torch.ones(COUNT if world.device.type == "cuda" else 4, device=world.device)


def small(world):
    return torch.ones(4, device=world.device)


def wait_for(*works):
    for work in works:
        work.wait()


def warm(world, *groups):
    for group in (None, *groups):
        dist.all_reduce(message(world), group=group)
    for call in (dist.send, dist.recv)[:: -1 if world.rank else 1]:
        call(message(world), 1 - world.rank)
    exchange = [P2POp(call, small(world), 1 - world.rank) for call in (dist.isend, dist.irecv)]
    wait_for(*dist.batch_isend_irecv(exchange))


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


def test_first_messages_on_two_groups(world):
    groups = [dist.new_group(), dist.new_group()]
    warm(world, *groups)
    send = P2POp(dist.isend, small(world), 1 - world.rank, groups[world.rank])
    receive = P2POp(dist.irecv, small(world), 1 - world.rank, groups[~world.rank])
    first = dist.batch_isend_irecv([send])  # here
    wait_for(*first, *dist.batch_isend_irecv([receive]))  # there


def test_first_message_back(world):
    group = dist.new_group()
    for each in (None, group):
        dist.all_reduce(small(world), group=each)
    (dist.recv if world.rank else dist.send)(small(world), 1 - world.rank, group)
    if world.rank == 0:
        work = dist.irecv(small(world), 1, group)  # here
        dist.barrier()
    else:
        dist.barrier()
        work = dist.isend(small(world), 0, group)  # there
    work.wait()


@pytest.mark.distributed(world_size=3)
def test_ring_on_one_communicator(world):
    group = dist.new_group(device_id=world.device)
    dist.all_to_all_single(*torch.ones(2, 3, device=world.device), group=group)
    sending = dist.isend(message(world), (world.rank + 1) % 3, group)  # here
    wait_for(sending, dist.irecv(message(world), (world.rank - 1) % 3, group))  # there


@pytest.mark.distributed(world_size=3, init=False)
def test_new_group_of_its_members_alone(world):
    dist.init_process_group(world.backend, device_id=world.device)
    dist.new_group([0, 1], use_local_synchronization=True)  # here


@pytest.mark.distributed(world_size=3, init=False)
def test_first_message_across_a_new_group(world):
    dist.init_process_group(world.backend, device_id=world.device)
    works = [dist.isend(small(world), 2)] if world.rank == 0 else []  # here
    dist.new_group([0, 1])
    works += [dist.irecv(small(world), 0)] if world.rank == 2 else []  # there
    wait_for(*works)


@before_2_15
def test_half_batched(world):
    warm(world)
    if world.rank == 0:
        dist.send(message(world), 1)  # here
    else:
        wait_for(*dist.batch_isend_irecv([P2POp(dist.irecv, message(world), 0)]))  # there


@before_2_15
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
        wait_for(*[dist.isend(small(world) * tag, 1, tag=tag) for tag in (1, 2)])  # there
    else:
        received = {tag: small(world) for tag in (2, 1)}
        for tag, tensor in received.items():
            dist.recv(tensor, 0, tag=tag)  # here
        assert received[2][0] == 2


def test_buffer_used_in_flight(world):
    work = dist.all_reduce(tensor := message(world), async_op=True)  # there
    last = tensor[-1].clone()  # here
    work.wait()
    assert last == 2


@pytest.mark.parametrize("call", ["all_reduce", "irecv"])
def test_future_that_is_only_done(world, call):
    tensor = message(world) * (1 + world.rank)
    if call == "all_reduce":
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
    else:
        work = dist.isend(tensor, 0) if world.rank else dist.irecv(tensor, 1)
    future = work.get_future()
    while not future.done():
        pass
    last = future.value()[0][-1].clone()  # here
    future.wait()
    assert last == 2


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
