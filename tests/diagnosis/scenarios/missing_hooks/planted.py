"""For each hook, a bug that the part of disttest which needs the hook would find."""

import importlib
import itertools

import pytest
import torch
import torch.distributed as dist

import disttest
from disttest._protocol.events import Observation
from disttest._torch import hooks
from disttest._torch.hook import Feature


def mismatch(world):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)


def race(world):
    work = dist.all_reduce(x := torch.ones(2), async_op=True)
    x.mul_(2)
    work.wait()


def destroyed_group(world):
    group = dist.new_group()
    dist.barrier()
    dist.destroy_process_group(group)
    dist.all_reduce(torch.ones(1), group=group)


def all_send_first(world):
    after, before = ((world.rank + step) % world.size for step in (1, -1))
    for work in [dist.isend(torch.ones(2), after), dist.irecv(torch.ones(2), before)]:
        work.wait()


def diverged_replicas(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1 + world.rank).step()


def same_data(world):
    if hooks.FSDP1_INIT.target.endswith("_gone"):
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=world.device)
    else:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for batch in torch.utils.data.DataLoader(torch.eye(2)):
        model(batch).sum().backward()


def different_experts(world):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    experts = [fully_shard(torch.nn.Linear(2, 2), mesh=mesh) for _ in range(2)]
    experts[world.rank](torch.ones(2)).sum().backward()


def one_file(world):
    torch.save(world.rank, world.tmp_path / "rank.pt")


def one_key(world):
    import torch.distributed.checkpoint as dcp

    dcp.save({"rank": world.rank}, checkpoint_id=world.tmp_path)


def never_resumes(world):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    torch.save(model.state_dict(), world.tmp_path / "last.pt")


def over_budget(world):
    if hooks.COMPILED_GRAPH.target.endswith("_gone"):
        importlib.import_module("torch._inductor.output_code")
    with disttest.measure() as used:
        torch.ones(2)
    assert used.peak_memory == 0


def lone_barrier(world):
    if world.rank:
        dist.barrier()


SIZES = itertools.count(2)
PLANTED = {
    Observation.CALLS: (mismatch, {}),
    Observation.WAITS: (race, {}),
    Observation.TENSOR_USES: (race, {}),
    Observation.GROUPS: (destroyed_group, {}),
    Observation.BATCHES: (all_send_first, {"backend": "nccl_sim"}),
    Observation.REPLICAS: (diverged_replicas, {}),
    Observation.DATA: (same_data, {}),
    Observation.FSDP_MODULES: (different_experts, {}),
    Observation.FILES: (one_file, {}),
    Observation.CHECKPOINTS: (one_key, {}),
    Feature.MEASURE: (over_budget, {}),
    Feature.COMPARISONS: (never_resumes, {"world_size": 1, "resume": True}),
    Feature.NCCL_SIM: (all_send_first, {"backend": "nccl_sim"}),
    Feature.DRY_RUN: (mismatch, {"backend": "dry_run"}),
    Feature.HANG_REPORTS: (lone_barrier, {"timeout": 4}),
    Feature.COMFORT: (mismatch, {}),
}


def case(index, row):
    bug, arguments = PLANTED[row.needed_for]
    is_for_dtensors = row.is_late and row.target.startswith("torch.")
    if row.needed_for is Feature.COMFORT and is_for_dtensors:
        bug, arguments = different_experts, {"backend": "dry_run"}
    if arguments.get("backend") == "nccl_sim":  # Ranks that failed to start are not tried again.
        arguments = {**arguments, "world_size": next(SIZES)}
    marker = pytest.mark.distributed(fresh=True, **arguments)
    return pytest.param(index, bug, marks=marker, id=f"row{index}")


@pytest.mark.parametrize(
    ("row", "bug"),
    [case(*each) for each in enumerate(hooks.TABLE) if each[1].needed_for in PLANTED],
)
def test_bug(world, row, bug):
    bug(world)
