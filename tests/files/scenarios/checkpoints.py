"""Saves through torch.distributed.checkpoint. `# here` is the line to blame."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh


class Position:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"seen": self.value}

    def load_state_dict(self, state):
        self.value = state["seen"]


class OwnKeys(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        renamed = {
            key.replace("own", f"own{dist.get_rank()}"): state_dict[key] for key in state_dict
        }
        super().set_up_planner(renamed, storage_meta, is_coordinator)


def test_conflict_of_every_sort(world):
    mesh, own = init_device_mesh("cpu", (world.size,)), torch.full((2,), world.rank)
    state = {
        "loader": Position(world.rank),
        "shard": own,
        "replica": DTensor.from_local(own, mesh, [Replicate()]),
        "same": torch.ones(2),
        "sharded": DTensor.from_local(own, mesh, [Shard(0)]),
    }
    dcp.async_save(state, checkpoint_id=world.tmp_path).result()  # here


def test_conflict_under_a_planner(world):
    state = {"own": world.rank, "other": world.rank}
    dcp.save(state, checkpoint_id=world.tmp_path, planner=OwnKeys())  # here


def test_each_saves_alone_into_one_folder(world):
    dcp.save({"rank": world.rank}, checkpoint_id=world.tmp_path, no_dist=True)


def test_legal_ddp_buffers(world):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("seen", torch.zeros(1))
    nn.parallel.DistributedDataParallel(model)(torch.randn(4, 2)).sum().backward()
    model.seen += world.rank
    state = {name: value.clone() for name, value in model.state_dict().items()}
    dcp.save({"model": state}, checkpoint_id=world.tmp_path)


def test_legal_equal_values_that_pickle_differently(world):
    word, order = "word" * 2, [0, 8][:: 1 if world.rank else -1]
    twice = (word, word if world.rank else "".join(word))
    value = (set(order), dict.fromkeys(order), twice, torch.arange(4 + world.rank)[:4])
    dcp.save(
        {"value": Position(value), f"own{world.rank}": world.rank}, checkpoint_id=world.tmp_path
    )


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_legal_saves_and_loads_in_turn(world):
    background = dist.new_group()
    for step in range(2):
        state = {"step": torch.tensor(step)}
        saving = dcp.async_save(state, checkpoint_id=world.tmp_path, process_group=background)
        dist.all_reduce(torch.ones(1))
        saving.result()
        dcp.load(state, checkpoint_id=world.tmp_path)
        dcp.save(state, checkpoint_id=world.tmp_path)


def test_legal_after_a_save_that_failed_on_one_rank(world):
    state = {"a": {"b": 0}, **({"a.b": 0} if world.rank else {})}
    with pytest.raises(dcp.CheckpointException):
        dcp.save(state, checkpoint_id=world.tmp_path / "failed")
    dcp.save({"a": {"b": 1}}, checkpoint_id=world.tmp_path)


def test_legal_without_collectives(world):
    dcp.save({"rank": world.rank}, checkpoint_id=world.tmp_path, use_collectives=False)
