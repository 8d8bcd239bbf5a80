"""Schedules at world size 4: broken ones, and the legal ones that look most like them."""

import os

import pytest
import torch
import torch.distributed as dist

RANK_AT_IMPORT = int(os.environ.get("RANK", -1))


def ring(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def test_legal_every_collective(world):
    assert world.rank == RANK_AT_IMPORT == dist.get_rank()
    x, each = torch.ones(4), [torch.ones(4) for _ in range(4)]
    dist.all_reduce(x)
    dist.broadcast(x, 2)
    dist.reduce(x, 1)
    dist.all_gather(each, x)
    dist.all_gather_into_tensor(torch.empty(16), x)
    dist.gather(x, each if world.rank == 3 else None, 3)
    dist.scatter(x, each if world.rank == 0 else None, 0)
    dist.reduce_scatter_tensor(x, torch.ones(16))
    dist.all_to_all_single(torch.empty(10), torch.ones(4 * world.rank + 4), [1, 2, 3, 4])
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    dist.barrier()


def test_missing_rank(world):
    if world.rank != 1:
        dist.all_reduce(torch.ones(4))  # here


def test_wrong_size(world):
    dist.broadcast(torch.ones(8 if world.rank == 1 else 4), 0)  # here


def test_all_send_first(world):
    after, before = ring(world)
    dist.send(torch.ones(1), after)  # here
    dist.recv(torch.ones(1), before)


def test_legal_ring(world):
    after, before = ring(world)
    sending = dist.isend(torch.ones(1), after)
    dist.recv(torch.ones(1), before)
    sending.wait()
    ops = [
        dist.P2POp(dist.isend, torch.ones(1), after),
        dist.P2POp(dist.irecv, torch.ones(1), before),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def test_legal_broadcast_ends_without_another_branch(world):
    """In gloo's tree rank 3 hears from rank 1, so rank 2 does not need it."""
    if world.rank == 3:
        dist.recv(torch.ones(1), 2)
    dist.broadcast(torch.ones(1), 0)
    if world.rank == 2:
        dist.send(torch.ones(1), 3)


def test_broadcast_needs_its_own_branch(world):
    if world.rank == 3:
        dist.recv(torch.ones(1), 1)  # here
    dist.broadcast(torch.ones(1), 0)
    if world.rank == 1:
        dist.send(torch.ones(1), 3)


def test_wrong_tag(world):
    if world.rank == 0:
        dist.send(torch.ones(1), 1, tag=1)
    elif world.rank == 1:
        dist.recv(torch.ones(1), 0, tag=2)  # here


def test_legal_tags_and_any_source(world):
    if world.rank == 0:
        works = [dist.isend(torch.ones(tag), 1, tag=tag) for tag in (1, 2)]
        print("heard from", [dist.recv(torch.ones(1)) for _ in range(3)])
        for work in works:
            work.wait()
    else:
        dist.send(torch.ones(1), 0)
        for tag in (2, 1) if world.rank == 1 else ():
            dist.recv(torch.ones(tag), 0, tag=tag)


def test_one_receive_too_many(world):
    for _ in range(4 if world.rank == 0 else 0):
        dist.recv(torch.ones(1))  # here
    if world.rank != 0:
        dist.send(torch.ones(1), 0)


def test_groups_in_other_orders(world):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if world.rank else groups[::-1]:
        dist.all_reduce(torch.ones(1), group=group)  # here


def test_legal_groups_in_other_orders(world):
    groups = [dist.new_group(), dist.new_group()]
    ordered = groups if world.rank else groups[::-1]
    works = [dist.all_reduce(torch.ones(1), group=each, async_op=True) for each in ordered]
    torch.futures.wait_all([work.get_future() for work in works])


def test_waits_for_future_too_soon(world):
    first, second = dist.new_group(), dist.new_group()
    for group in (first, second) if world.rank else (second, first):
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)  # here
        work.get_future().then(lambda done: done.value()).wait()


def test_only_own_new_group(world):
    dist.new_group([0, 1] if world.rank < 2 else [2, 3])  # here


def test_legal_own_new_group(world):
    ranks = [0, 1] if world.rank < 2 else [2, 3]
    dist.barrier(dist.new_group(ranks, use_local_synchronization=True))


def test_never_matched(world):
    if world.rank == 2:
        dist.all_reduce(torch.ones(1), async_op=True)  # here


def test_dropped_handle(world):
    if world.rank == 0:
        dist.isend(torch.ones(1), 1)  # here
    dist.barrier()
    if world.rank == 1:
        dist.recv(torch.ones(1), 0)


def test_legal_handle_outlives_its_message(world):
    work = dist.isend(torch.ones(1), 1) if world.rank == 0 else None
    if world.rank == 1:
        dist.recv(torch.ones(1), 0)
    dist.barrier()
    del work


def test_wrong_output_size(world):
    dist.all_gather_into_tensor(torch.empty(8), torch.ones(4))  # here


def test_destroyed_group(world):
    dist.destroy_process_group(group := dist.new_group())
    dist.barrier(group)  # here


def test_one_rank_raises(world):
    print(f"I am rank {world.rank}")
    if world.rank == 2:
        raise KeyError("lost")  # here
    dist.barrier()


def test_raises_behind_a_deadlock(world):
    if world.rank != 3:
        dist.barrier()
        raise KeyError("never reached")


def test_one_rank_exits(world):
    if world.rank == 3:
        os._exit(0)  # here
    dist.barrier()


def test_one_rank_skips(world):
    if world.rank == 1:
        pytest.skip("not me")  # here
    dist.barrier()


@pytest.mark.xfail(strict=True)
def test_expected_deadlock(world):
    if world.rank:
        dist.barrier()


@pytest.mark.distributed(init=False)
def test_legal_own_default_group(world):
    dist.init_process_group("nccl")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.distributed(init=False)
def test_one_rank_makes_no_group(world):
    if world.rank != 2:
        dist.init_process_group("gloo")  # here
