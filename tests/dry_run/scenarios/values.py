"""Tests that need something from their peers, and those that only seem to."""

import contextlib
import copy
import datetime
import json
import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from disttest import faults


def total():
    x = torch.ones(4)
    dist.all_reduce(x)
    return x


def test_needs_sum(world):
    torch.testing.assert_close(total(), torch.full([4], 4.0))  # here


def test_needs_sum_although_it_would_pass(world):
    assert (total() * 2).sum() > 0  # here


def test_needs_branch(world):
    if not math.isnan(total().mean().item() / 2):  # here
        dist.barrier()


def through_autograd(x):
    weight = torch.ones(4, requires_grad=True)
    (weight * x).sum().backward()
    return weight.grad


def through_inference_mode(x):
    with torch.inference_mode():
        return x.to(torch.float64).expand(2, 4).reshape(8)


def through_a_group_of_one(x):
    dist.all_gather_into_tensor(result := torch.empty(4), x, dist.new_subgroups(1)[0])
    return result


WAYS = (
    through_a_group_of_one,
    through_autograd,
    through_inference_mode,
    copy.deepcopy,
    lambda x: torch.tensor(x),
    lambda x: torch.zeros(8).index_copy_(0, torch.arange(4), x.data)[:2],
    lambda x: torch.add(x, 1, out=torch.empty(4)),
    lambda x: torch.cat([torch.ones(1), x[1:]]).argmax(),
    lambda x: torch.ones(4).to_sparse().mul(x).to_dense(),
    lambda x: torch.vmap(torch.sin)(x),
)


def test_legal_results_of_received_values_are_unknown_too(world):
    shown = [str(way(total()).sum().item()) for way in WAYS]
    assert shown == ["<UnknownValue>"] * len(WAYS)


def test_needs_shape(world):
    dist.all_reduce(torch.nonzero(total()))  # here


def test_needs_number_for_json(world):
    json.dumps(total().tolist())  # here


def test_needs_object(world):
    dist.all_gather_object([None] * world.size, world.rank)  # here


def test_needs_store(world):
    dist.FileStore(str(world.tmp_path / "store"), world.size).get("key")  # here


def test_needs_file(world):
    if world.rank == 0:
        (world.tmp_path / "model").write_text("weights")
    dist.barrier()
    if (world.tmp_path / "model").exists():  # here
        dist.barrier()


def test_needs_fault(world):
    faults.kill(1)  # here


def test_needs_timing(world):
    if world.rank == 0:
        work = dist.irecv(torch.ones(1), 1)  # here
        with contextlib.suppress(RuntimeError):
            work.wait(datetime.timedelta(seconds=1))


def test_needs_error(world):
    with pytest.raises(RuntimeError):  # here
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)


def test_needs_value_in_a_thread(world):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: bool(total().sum())).result()  # here


@pytest.mark.xfail(strict=True)
def test_needs_value_on_one_rank_under_xfail(world):
    x = total()
    assert world.rank != 1 or x[0] == 0  # here


@pytest.mark.distributed(backend="dry_run")
def test_is_for_dry_runs_alone(world):
    assert total()[0] == 4


def test_needs_a_thread_to_send(world):
    if world.rank == 0:
        sender = threading.Timer(0.2, dist.send, [torch.ones(1), 1])
        sender.start()
        dist.barrier()
        sender.join()
    else:
        dist.recv(torch.ones(1), 0)
        dist.barrier()


def test_legal_profiler_counts_each_call_once():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for _ in range(3):
        with torch.profiler.profile() as profile:
            model(torch.ones(4, 8)).sum().backward()
    assert [each.name for each in profile.events()].count("c10d::allreduce_") == 1


def test_legal_logging(world):
    losses = [total().sum().item() for _ in range(2)]
    print(f"{sum(losses) / len(losses):.3f}", total(), f"{total().sum():.1f}")
    logging.getLogger().warning("loss %.3f after %d steps", losses[0], total().int()[0].item())
    assert isinstance(losses[0], float)


def test_legal_own_values(world):
    x = total()
    assert x.shape == (4,) and not torch.zeros_like(x).any()
    assert x.copy_(torch.arange(4)).tolist() == [0, 1, 2, 3]
    alone, _ = dist.new_subgroups(1)
    dist.all_to_all_single(copied := torch.empty(4), x, group=alone)
    assert torch.equal(copied, x)
    (world.tmp_path / "logs" / str(world.rank)).mkdir(parents=True)
    (own := world.tmp_path / "own").write_text("mine")
    assert own.read_text() == "mine"


def test_deadlock_before_the_value(world):
    if world.rank != 1:
        assert total()[0] == 4


def test_wrong_shape_of_a_received_tensor(world):
    total() @ torch.ones(5)  # here
