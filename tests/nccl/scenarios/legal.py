"""What NCCL takes, though gloo may not, and what only looks as if it could hang there."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import P2POp, ReduceOp, pipelining
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel
from torch.testing import assert_close

import disttest

pytestmark = pytest.mark.distributed(world_size=4)


@pytest.fixture(autouse=True)
def on_the_device(world):
    if world.device.type == "cuda":
        torch.set_default_device(world.device)
    yield
    torch.set_default_device(None)


def own(dtype=torch.float32, count=2):
    return torch.full((count,), dist.get_rank() + 1.0).to(dtype)


def neighbours():
    rank, size = dist.get_rank(), dist.get_world_size()
    return (rank - 1) % size, (rank + 1) % size


def exchange(*operations):
    (work,) = dist.batch_isend_irecv(list(operations))
    work.wait()


@pytest.mark.parametrize(
    ("dtype", "op", "expected"),
    [
        (torch.float8_e4m3fn, ReduceOp.SUM, 10),
        (torch.bfloat16, ReduceOp.AVG, 2.5),
        (torch.int64, ReduceOp.AVG, 2),
        (torch.bool, ReduceOp.SUM, 1),
        (torch.float32, "premul", 5),
    ],
    ids=["float8", "average", "int_average", "bool", "premul_sum"],
)
def test_reductions(world, dtype, op, expected):
    is_old_gpu = world.device.type == "cuda" and torch.cuda.get_device_capability() < (9, 0)
    if dtype is torch.float8_e4m3fn and is_old_gpu:
        pytest.skip("NCCL reduces float8 from Hopper on")
    op = dist._make_nccl_premul_sum(0.5) if op == "premul" else op
    everywhere, at_root, share = own(dtype), own(dtype), own(dtype)
    dist.all_reduce(everywhere, op, async_op=True).wait()
    dist.reduce(at_root, 1, op)
    dist.reduce_scatter_tensor(share, own(dtype, 8), op)
    assert everywhere.float().tolist() == share.float().tolist() == [expected] * 2
    assert at_root.float().tolist() == (
        [expected] * 2 if world.rank == 1 else own(dtype).float().tolist()
    )


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.complex64, torch.float64], ids=str)
def test_moves(world, dtype):
    ranks = [1, 2, 3, 4]

    def values(tensors):
        return [int(each.flatten().to(torch.complex64).real[0]) for each in tensors]

    stacked, mixed, tensor = torch.zeros(4, 2).to(dtype), own(dtype, 4), own(dtype)
    dist.all_gather_into_tensor(stacked, own(dtype))
    dist.all_to_all_single(mixed, own(dtype, 4))
    dist.broadcast(tensor, 2)
    assert (values(stacked), values(mixed), values([tensor])) == (ranks, ranks, [3])
    slots = [own(dtype) for _ in ranks]
    dist.all_to_all(slots, [own(dtype) for _ in ranks])
    assert values(slots) == ranks
    dist.scatter(tensor, slots[::-1] if world.rank == 0 else None)
    assert values([tensor]) == [4 - world.rank]
    if not dtype.is_complex:
        dist.gather(tensor, slots if world.rank == 3 else None, 3)
        assert values(slots) == (ranks[::-1] if world.rank == 3 else ranks)


def test_uneven_sizes(world):
    slots = [torch.zeros(rank + 1) for rank in range(4)]
    dist.all_gather(slots, own(count=world.rank + 1))
    assert [slot.tolist() for slot in slots] == [[n] * n for n in range(1, 5)]
    share = own(count=world.rank + 1)
    dist.reduce_scatter(share, slots)
    assert_close(share, 4 * own(count=world.rank + 1))
    received = torch.zeros(6)
    dist.all_to_all_single(received, own(count=4 * world.rank), [0, 1, 2, 3], [world.rank] * 4)
    assert received.tolist() == [2, 3, 3, 4, 4, 4]


def test_objects_and_functional_collectives(world):
    names = [None] * 4
    dist.all_gather_object(names, "x" * world.rank)
    assert names == ["", "x", "xx", "xxx"]
    assert functional.reduce_scatter_tensor(own(count=4), "avg", 0, dist.group.WORLD).item() == 2.5


def test_calls_on_one_group_run_in_order():
    first, second = own(), own()
    dist.all_reduce(first, async_op=True)
    dist.all_reduce(first, ReduceOp.AVG, async_op=True)
    dist.all_reduce(second, async_op=True).wait()
    assert first.tolist() == second.tolist() == [10, 10]


def test_batched_ring_with_a_message_to_oneself(world):
    before, after = neighbours()
    sent, received, copied = torch.arange(6.0), torch.zeros(6), torch.zeros(2)
    exchange(
        P2POp(dist.isend, sent, after),
        P2POp(dist.irecv, received, before),
        P2POp(dist.isend, own(), world.rank),
        P2POp(dist.irecv, copied, world.rank),
    )
    assert_close((received, copied), (sent, own()))


def test_unbatched_ring_in_which_odd_ranks_receive_first(world):
    (before, after), received = neighbours(), own()
    calls = [lambda: dist.isend(own(), after), lambda: dist.irecv(received, before)]
    for work in [call() for call in calls[:: -1 if world.rank % 2 else 1]]:
        work.wait()
        work.wait()
    assert received[0] == before + 1


def test_tags_are_ignored_and_handles_can_be_polled(world):
    if world.rank == 0:
        dist.send(own(), 1, tag=1)
    elif world.rank == 1:
        work = dist.irecv(received := own(), 0, tag=2)
        while not work.is_completed():
            pass
        assert received[0] == 1


def test_a_batch_of_two_ranks_after_a_collective(world):
    dist.barrier()
    if world.rank < 2:
        exchange(P2POp(dist.irecv if world.rank else dist.isend, tensor := own(), 1 - world.rank))
        assert tensor[0] == 1


def test_batches_that_cross_on_a_group_for_each_direction(world):
    groups, peer = [dist.new_group(), dist.new_group()], world.rank ^ 1
    for group in groups:
        dist.all_to_all_single(own(count=4), own(count=4), group=group)  # Connects every pair.
    sending = dist.batch_isend_irecv([P2POp(dist.isend, own(), peer, groups[world.rank % 2])])
    exchange(P2POp(dist.irecv, received := own(), peer, groups[peer % 2]))
    sending[0].wait()
    assert received[0] == peer + 1


def test_a_batch_meets_a_plain_call_on_an_eager_group(world):
    group = dist.new_group(device_id=world.device)
    if world.rank == 0:
        dist.send(own(), 1, group)
    elif world.rank == 1:
        exchange(P2POp(dist.irecv, tensor := own(), 0, group))
        assert tensor[0] == 1


@pytest.mark.parametrize("by", ["future", "poll"])
def test_a_receive_is_followed_from_afar_while_other_calls_run(world, by):
    group, peer = dist.new_group(), world.rank ^ 1
    for call in (dist.send, dist.recv)[:: -1 if world.rank % 2 else 1]:
        call(own(), peer, group)
    if world.rank % 2 == 0:
        work = dist.irecv(received := own(), peer, group)
        future = work.get_future() if by == "future" else work.is_completed()
    for _ in range(5):
        dist.all_reduce(own())
    if world.rank % 2:
        dist.send(own(), peer, group)
    elif by == "future":
        assert future.then(lambda done: done.value()[0] * 2).wait()[0] == 2 * (peer + 1)
    else:
        work.wait()
    assert world.rank % 2 or received[0] == peer + 1


@pytest.mark.filterwarnings("error::disttest.CollectiveWarning")
def test_shapes_that_differ_by_a_dimension_of_one(world):
    shape = (1, 8) if world.rank else (8,)
    dist.all_to_all([torch.zeros(8) for _ in range(4)], [torch.ones(shape)] * 4)
    dist.all_to_all_single(output := torch.zeros(4, *shape), torch.ones(4, *shape))
    assert output.sum() == 32


@pytest.mark.distributed(init=False)
def test_each_rank_makes_only_its_own_half_of_an_eager_group(world):
    dist.init_process_group(world.backend, device_id=world.device)
    half = dist.new_group([world.rank & 2, world.rank | 1], use_local_synchronization=True)
    dist.all_reduce(tensor := own(), group=half)
    assert tensor[0] == (7 if world.rank > 1 else 3)


def test_groups_in_one_order_with_waits_in_another(world):
    groups = [dist.new_group(), dist.new_group()]
    works = [dist.all_reduce(own(), group=group, async_op=True) for group in groups]
    for work in works[:: -1 if world.rank else 1]:
        work.wait()


def test_gloo_groups_keep_gloos_rules(world):
    groups = [dist.new_group(backend="gloo") for _ in range(2)][:: -1 if world.rank else 1]
    flags = [torch.tensor([1 << world.rank], device="cpu") for _ in groups]
    for work in [
        dist.all_reduce(*each, async_op=True)
        for each in zip(flags, [ReduceOp.BOR] * 2, groups, strict=True)
    ]:
        work.wait()
    assert flags == [15, 15]
    dist.monitored_barrier(groups[-1 if world.rank else 0])


@pytest.mark.parametrize("kind", ["ddp", "fsdp2_with_tensor_parallelism"])
def test_training(world, kind):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    model, batch = copy.deepcopy(reference), torch.randn(4, 2, 8)
    if kind == "ddp":
        model, mine = nn.parallel.DistributedDataParallel(model), batch[world.rank]
    else:
        mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": tensor_parallel.ColwiseParallel(), "2": tensor_parallel.RowwiseParallel()}
        fully_shard(tensor_parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
        mine = batch.chunk(2)[world.rank // 2]
    for each, inputs in ((model, mine), (reference, batch)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            each(inputs).square().mean().backward()
            optimizer.step()
    disttest.assert_matches_reference(model, reference)


@pytest.mark.parametrize(
    "hook",
    [
        default_hooks.bf16_compress_hook,
        default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook),
    ],
)
def test_gradients_compressed_to_bfloat16(hook):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False))
    model.register_comm_hook(None, hook)
    model(own() + 2**-10).backward()  # float32 and float16 would keep the small part.
    assert model.module.weight.grad.tolist() == [[2.5, 2.5]]


@pytest.mark.parametrize(
    "name",
    ["GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble"],
)
def test_pipeline(world, name):
    torch.manual_seed(0)
    mine = [world.rank] if name in ("GPipe", "1F1B") else [world.rank, world.rank + 4]
    mine = [world.rank, 7 - world.rank] if name.startswith("ZBV") else mine
    reference = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4 * len(mine))))
    inputs, target = torch.randn(2, 16, 4)
    stages = [
        pipelining.PipelineStage(copy.deepcopy(reference[at]), at, len(reference), world.device)
        for at in mine
    ]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages if len(mine) > 1 else stages[0], 8, loss_fn=nn.MSELoss())
    is_last = len(reference) - 1 in mine
    schedule.step(*[inputs] * (0 in mine), target=target if is_last else None)
    nn.MSELoss()(reference(inputs), target).backward()
    for at, stage in zip(mine, stages, strict=True):
        assert_close(stage.submod.weight.grad, reference[at].weight.grad)


def test_the_future_gives_the_output():
    future = dist.all_reduce(own(), ReduceOp.AVG, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().tolist() == [5, 5]


@pytest.mark.distributed(backend="nccl_sim", world_size=2)
@pytest.mark.parametrize("by", ["dist", "functional"])
def test_a_call_that_lost_its_peer_never_seems_to_have_worked(by):
    dist.barrier()
    disttest.faults.kill(1)
    with pytest.raises(RuntimeError, match="by peer"):
        if by == "dist":
            dist.all_reduce(own(), ReduceOp.AVG)
        else:
            functional.all_reduce(own(), "avg", dist.group.WORLD).wait()
