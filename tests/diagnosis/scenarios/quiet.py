"""Bugs beside something that might silence a check, at world size 3 and with no option.

`test_bug_*` must fail, `test_unknown_*` must be NotChecked, and `test_legal_*` must pass.
"""

import datetime
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

SHORT = datetime.timedelta(seconds=1)


def mismatch(rank, group=None):
    op = dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(2), op, group)  # bug


def fail_a_future(_):
    (future := torch.futures.Future()).set_exception(ValueError("no such shard"))
    with pytest.raises(ValueError):
        future.wait()


def give_a_short_list(rank):
    if rank == 0:  # Nothing is sent, so this rank stays in step.
        with pytest.raises((ValueError, RuntimeError)):
            dist.all_gather([torch.ones(1)], torch.ones(1))


def time_out_on_another_group(rank):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(RuntimeError):
            dist.irecv(torch.ones(1), 1, group).wait(SHORT / 10)
    dist.barrier()


ERRORS = [fail_a_future, give_a_short_list, time_out_on_another_group]


@pytest.mark.parametrize("catch", ERRORS)
def test_bug_before_an_error(world, catch):
    mismatch(world.rank)
    catch(world.rank)


@pytest.mark.parametrize("catch", ERRORS)
def test_bug_after_an_error(world, catch):
    catch(world.rank)
    mismatch(world.rank)


@pytest.mark.parametrize("catch", ERRORS)
def test_legal_error(world, catch):
    catch(world.rank)
    dist.all_reduce(torch.ones(2))


def test_bug_earlier_on_the_group_that_fails(world):
    group = dist.new_group()
    mismatch(world.rank, group)
    if world.rank == 0:
        with pytest.raises(RuntimeError):
            dist.irecv(torch.ones(1), 1, group).wait(SHORT / 10)
    dist.barrier()


@pytest.mark.parametrize("order", [(1, 2), (2, 1)], ids=["thread_first", "thread_last"])
def test_unmatched_beside_a_thread(world, order):
    def heartbeat():
        while not stop.wait(0.1):
            torch.ones(1)

    stop = threading.Event()
    if world.rank == 1:
        threading.Thread(target=heartbeat, daemon=True).start()
    if world.rank == 0:
        HANDLES.extend(dist.isend(torch.ones(1), peer) for peer in order)


HANDLES = []


def share_loss():
    dist.all_reduce(torch.ones(1))  # loss


def share_count():
    dist.all_reduce(torch.ones(1))  # count


def test_bug_opposite_orders(world):
    if world.rank == 1:
        share_count()
        share_loss()
    else:
        share_loss()
        share_count()


class Experts(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.left, self.right = shard(nn.Linear(6, 6)), shard(nn.Linear(6, 6))

    def forward(self, x):
        return (self.left if dist.get_rank() < 2 else self.right)(x)


def test_bug_different_experts():
    from torch.distributed.fsdp import fully_shard

    fully_shard(Experts(fully_shard))(torch.ones(2, 6)).sum().backward()


def test_doubt_different_lines(world):
    if world.rank == 0:
        share_count()
    else:
        share_loss()


def test_legal_ranks_take_turns_to_have_no_data(world):
    def share(has_data):
        if has_data:
            dist.all_gather([torch.empty(1) for _ in range(3)], torch.ones(1))
        else:
            dist.all_gather([torch.empty(1) for _ in range(3)], torch.zeros(1))

    share(world.rank == 0)
    share(world.rank != 0)


def test_legal_roots_on_lines_of_their_own(world):
    for root in range(world.size):
        if world.rank == root:
            dist.broadcast(torch.ones(1), root)
            dist.reduce(torch.ones(1), root)
        else:
            dist.broadcast(torch.empty(1), root)
            dist.reduce(torch.zeros(1), root)


def share_norm():
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("count", [2, 3])
def test_bug_order_from_a_list(world, count):
    functions = [share_loss, share_count, share_norm][:count]
    for share in functions[1:] + functions[:1] if world.rank == 1 else functions:
        share()


def send_data():
    dist.all_gather([torch.empty(1) for _ in range(3)], torch.ones(1))


def send_padding():
    dist.all_gather([torch.empty(1) for _ in range(3)], torch.zeros(1))


def test_legal_condition_chooses_the_function(world):
    for turn in range(world.size):
        (send_data if turn == world.rank else send_padding)()


def test_legal_early_return_chooses_the_line(world):
    def share(has_data):
        if not has_data:
            send_padding()
            return
        send_data()

    for turn in range(world.size):
        share(turn == world.rank)


@pytest.mark.distributed(allow="InvalidArgument")
def test_legal_since_it_is_allowed(world):
    mismatch(world.rank)


@pytest.mark.distributed(allow=["BufferRace"])
def test_bug_of_another_kind_than_the_allowed(world):
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    x.sum()
    work.wait()
    mismatch(world.rank)


@pytest.mark.distributed(allow="InvalidArgument")
def test_allowed_finding_does_not_hide_an_assertion(world):
    mismatch(world.rank)
    assert world.rank != 2


@pytest.mark.distributed(init=False)
def test_unknown_ranks_in_another_order(world):
    store = f"file://{world.tmp_path}/store"
    dist.init_process_group("gloo", store, rank=world.size - 1 - world.rank, world_size=world.size)
    dist.barrier()


@pytest.mark.distributed(init=False, allow="NotChecked")
def test_legal_since_not_checked_is_allowed(world):
    test_unknown_ranks_in_another_order(world)


@pytest.mark.distributed(init=False)
def test_legal_each_rank_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))


def test_unknown_backend_object_of_no_group(world):
    store = dist.FileStore(str(world.tmp_path / "store"))
    dist.ProcessGroupGloo(store, world.rank, world.size).allreduce([torch.ones(1)]).wait()


@pytest.mark.distributed(init=False, fresh=True)
def test_unknown_group_written_in_python():
    class Lonely(dist.ProcessGroup):
        def getBackendName(self):
            return "lonely"

    dist.Backend.register_backend("lonely", lambda _, *place: Lonely(*place[:2]), devices="cpu")
    dist.init_process_group("lonely")
