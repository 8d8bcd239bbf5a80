"""At world size 3, with rank 1 as the odd one."""

import contextlib
import datetime
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def test_count_that_aborts(world):
    if world.rank == 1:
        dist.all_reduce(torch.ones(4))  # here
    else:
        dist.all_reduce(torch.ones(800))  # others


def test_count_that_aborts_beside_a_handler(world):
    if world.rank == 1:
        dist.all_reduce(torch.ones(4))  # here
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(800))  # others


def test_count_that_succeeds(world):
    if world.rank == 1:
        dist.broadcast(torch.ones(8), src=0)  # here
    else:
        dist.broadcast(torch.ones(4), src=0)  # others


def test_dtype(world):
    if world.rank == 1:
        dist.all_reduce(torch.ones(4, dtype=torch.int32))  # here
    else:
        dist.all_reduce(torch.ones(4))  # others


def test_root(world):
    if world.rank == 1:
        dist.broadcast(torch.ones(4), src=1)  # here
    else:
        dist.broadcast(torch.ones(4), src=0)  # others


def test_reduce_op(world):
    tensor = torch.ones(6)
    if world.rank == 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)  # here
    else:
        dist.all_reduce(tensor)  # others
    assert tensor.tolist() == [3] * 6


def test_operation_issued_by_ddp(world):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    if world.rank == 1:
        dist.all_reduce(torch.ones(6), dist.ReduceOp.MIN)  # here
    else:
        model(torch.ones(1, 2)).sum().backward()  # others


def test_receive_size(world):
    if world.rank == 1:
        dist.recv(torch.ones(8), src=0)  # here
    if world.rank == 0:
        dist.send(torch.ones(4), dst=1)  # others


def test_count_on_one_line(world):
    dist.broadcast(torch.ones(8 if world.rank == 1 else 4), src=0)


def test_any_source(world):
    if world.rank == 1:
        dist.send(torch.ones(2, dtype=torch.int32), 0)  # here
    if world.rank == 0:
        dist.recv(torch.ones(2))  # others


def test_named_beside_any_source(world):
    if world.rank == 1:
        dist.send(torch.ones(2), 0)  # here
        dist.send(torch.ones(1), 0)
    if world.rank == 0:
        dist.recv(torch.ones(8), src=1)  # others
        dist.recv(torch.ones(1))


def backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def test_direct_call_of_another_kind(world):
    if world.rank == 1:
        backend().broadcast([torch.ones(1)]).wait()  # here
    else:
        dist.all_reduce(torch.ones(1))  # others


def test_new_group_with_another_list(world):
    if world.rank == 1:
        dist.new_group([1, 2])  # here
    else:
        dist.new_group([0, 1])  # others


def test_new_group_skipped_by_a_non_member(world):
    if world.rank != 1:
        dist.new_group([0, 2])  # others
    dist.barrier(dist.new_group([0, 1, 2]))  # here


def test_splits(world):
    expected = [2, 2, 3 if world.rank == 1 else 2]
    dist.all_to_all_single(torch.ones(sum(expected), 4), torch.ones(6, 4), expected, [2, 2, 2])


def test_lists_of_sizes(world):
    size = 2 if world.rank == 1 else 1
    dist.all_to_all([torch.ones(size) for _ in range(3)], [torch.ones(size) for _ in range(3)])


@pytest.mark.distributed(init=False)
def test_leaves_its_own_group(world):
    dist.init_process_group("gloo")
    dist.barrier()
    if world.rank != 1:
        dist.barrier()  # here
    dist.destroy_process_group()


@pytest.mark.distributed(init=False)
def test_leaves_during_a_call(world):
    dist.init_process_group("gloo")
    store = dist.group.WORLD.get_group_store()
    dist.barrier()
    if world.rank == 0:
        store.wait(["1 left", "2 left"])
        dist.recv(torch.ones(1), src=1)  # here
    if world.rank == 1:
        dist.isend(torch.ones(1), dst=0)
    dist.destroy_process_group()
    store.set(f"{world.rank} left", "")


def test_leaves_a_send(world):
    if world.rank == 1:
        dist.isend(torch.full((1,), 666.0), dst=0)  # here


def test_successor_of_the_send(world):
    tensor = torch.ones(1)
    if world.rank == 1:
        dist.send(tensor, dst=0)
    if world.rank == 0:
        dist.recv(tensor, src=1)
    assert tensor.item() == 1


def test_leaves_a_collective(world):
    if world.rank == 1:
        dist.all_reduce(torch.ones(1), async_op=True)  # here


def test_leaves_a_functional_collective(world):
    if world.rank == 1:
        functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)  # here


def test_peer_outside_the_world(world):
    if world.rank == 1:
        dist.send(torch.ones(1), dst=7)  # here


def test_destroyed_group():
    group = dist.new_group()
    dist.barrier()
    dist.destroy_process_group(group)
    dist.all_reduce(torch.ones(1), group=group)  # here


def test_legal_same_count_in_another_shape(world):
    dist.all_reduce(torch.ones(3, 2) if world.rank == 1 else torch.ones(2, 3))


def test_legal_never_waited():
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()


def test_legal_uneven(world):
    received = torch.empty(6)
    sent = torch.ones(world.size * (world.rank + 1))
    dist.all_to_all_single(received, sent, [1, 2, 3], [world.rank + 1] * world.size)
    dist.all_gather_object([None] * world.size, "x" * world.rank)
    indices = [list(range(world.rank + 1))]
    dist.all_reduce(torch.sparse_coo_tensor(indices, indices[0], (4,), check_invariants=True))


@pytest.mark.parametrize("overlaps", [False, True])
def test_legal_any_source_among_sizes(world, overlaps):
    if world.rank:
        dist.send(torch.ones(1), 0)
        dist.send(torch.ones(world.rank + 1), 0, tag=overlaps)
    elif overlaps:
        for work in [dist.irecv(torch.ones(1)) for _ in range(2)]:
            work.wait()
        dist.recv(torch.ones(3), 2, tag=1)
        dist.recv(torch.ones(2), tag=1)
    else:
        dist.recv(torch.ones(1), 2)
        dist.recv(torch.ones(3), 2)
        dist.recv(torch.ones(1))
        dist.recv(torch.ones(2), 1)


def test_legal_direct_calls_on_one_rank(world):
    total = torch.ones(1)
    if world.rank == 1:
        backend().allreduce([total]).wait()
        backend().send([total], 0, 3).wait()
    else:
        dist.all_reduce(total)
    if world.rank == 0:
        dist.recv(total, 1, tag=3)
    dist.barrier()
    assert total.item() == 3


def test_legal_groups_of_one(world):
    dist.barrier(dist.new_group([world.rank]))


def test_legal_lists_in_another_order(world):
    dist.new_group([0, 2] if world.rank else (2, 0))


def test_legal_subgroups():
    dist.barrier(dist.new_subgroups_by_enumeration([[0, 2], [1]])[0])


def test_legal_mesh(world):
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("data", "model"))
    dist.barrier(mesh["model"].get_group())


def test_legal_even_beside_explicit_splits(world):
    splits = [2, 2, 2] if world.rank == 1 else None
    dist.all_to_all_single(torch.ones(6), torch.ones(6), splits, splits)


def test_legal_more_distinct_calls_than_are_remembered(world):
    alone = dist.new_group([0])
    for size in range(1, 9000 if world.rank == 0 else 1):
        dist.all_reduce(torch.empty(size, dtype=torch.int8), group=alone)


def test_legal_kindred_operations(world):
    if world.rank == 1:
        dist.all_gather_into_tensor(torch.empty(6), torch.ones(2))
    else:
        dist.all_gather([torch.empty(2) for _ in range(3)], torch.ones(2))


def test_legal_refused_on_one_rank(world):
    if world.rank == 1:
        with pytest.raises(RuntimeError, match="invalid root rank"):
            dist.broadcast(torch.ones(1), src=7)
    dist.barrier()


def test_legal_expects_an_error(world):
    group = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=3))
    if world.rank < 2:
        with pytest.raises(RuntimeError):
            dist.barrier(group) if world.rank else dist.broadcast(torch.ones(1), 1, group)


@pytest.mark.distributed(check_collectives=False)
def test_legal_checks_off(world):
    dist.broadcast(torch.ones(8 if world.rank else 4), src=0)
    dist.barrier()


def test_legal_threads():
    def reduce_often(group):
        for _ in range(50):
            dist.all_reduce(torch.ones(1), group=group)

    threads = [threading.Thread(target=reduce_often, args=[dist.new_group()]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_legal_compiled(world, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def total(tensor):
        tensor = tensor * 2
        dist.all_reduce(tensor)
        return functional.all_reduce(tensor, "max", dist.group.WORLD) + 1

    assert total(torch.ones(2)).tolist() == [2 * world.size + 1] * 2


def test_legal_compiled_with_a_graph_break(world):
    @torch.compile(backend="eager")
    def total(tensor):
        tensor = tensor * 2
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        return tensor + 1

    assert total(torch.ones(2)).tolist() == [2 * world.size + 1] * 2
