"""Trainers that save and resume, each with one planted fault and as its correct twin.

A fault's id holds the words that its report must have.
"""

import copy
import os
import threading

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler

import disttest

STEPS = 3


def planted(**faults):
    """Gives the test a `bug`: each fault's name, and then "twin"."""
    named = [pytest.param(name, id=f"{name}: {words}") for name, words in faults.items()]
    return pytest.mark.parametrize("bug", [*named, "twin"])


def setting(dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 2))
    return model, torch.randn(STEPS, 12, 4)


def train(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    return loss.item()


def save(state, path):
    torch.save(state, temporary := path.with_suffix(".tmp"))
    os.replace(temporary, path)


@planted(
    optimizer="lost the optimizer's state",
    scheduler="lost the learning rate",
    dropout="lost a random generator",
    augmentation="that of numpy",
    position="lost its place in the data",
    counter="but took 1 more step",
    half="has weights of no step",
    total="tracked another value",
    in_place="raised EOFError",
    other_name="started again from the first step",
)
@pytest.mark.distributed(world_size=1, resume=True)
def test_state(world, bug):
    model, batches = setting(dropout=0.5 * (bug != "augmentation"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    first, total, path = 0, 0.0, world.tmp_path / "last.pt"
    if path.exists() and bug != "other_name":
        state = torch.load(path, weights_only=False)
        for name in parts.keys() - {bug}:
            parts[name].load_state_dict(state[name])
        if bug != "dropout":
            torch.set_rng_state(state["torch"])
        if bug != "augmentation":
            numpy.random.set_state(state["numpy"])
        first, total = state["step"] + (bug == "counter"), state["total"] * (bug != "total")
    for step in range(first, STEPS):
        scale = numpy.random.rand() if bug in ("augmentation", "twin") else 1
        total += train(model, optimizer, batches[step - first * (bug == "position")] * scale)
        scheduler.step()
        if step == 0:
            state = {name: each.state_dict() for name, each in parts.items()}
            if bug == "half":
                state["model"] = {name: each.half() for name, each in state["model"].items()}
            state |= {"torch": torch.get_rng_state(), "numpy": numpy.random.get_state()}
            (torch.save if bug == "in_place" else save)(state | {"step": 1, "total": total}, path)
    disttest.track(total=total)


@planted(statistics="lost Sequential.0.running_mean", average="lost AveragedModel.")
@pytest.mark.distributed(world_size=1, resume=True)
def test_untrained(world, bug):
    """No gradient depends on either, and the average has the statistics too.

    The copy for evaluation need not be saved.
    """
    inner, batches = setting()
    model = nn.Sequential(nn.BatchNorm1d(4), inner)
    average, scratch = AveragedModel(model), copy.deepcopy(model)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
    if (path := world.tmp_path / "last.pt").exists():
        state, first = torch.load(path), 2
        model.load_state_dict(state["parameters" if bug == "statistics" else "model"], False)
        if bug != "average":
            average.load_state_dict(state["average"])
    for step in range(first, STEPS):
        train(model, optimizer, batches[step])
        average.update_parameters(model)
        scratch.load_state_dict(model.state_dict())
        if step == 1:
            state = {"model": model.state_dict(), "average": average.state_dict()}
            save(state | {"parameters": dict(model.named_parameters())}, path)


@planted(average="lost AveragedModel.module.")
@pytest.mark.distributed(world_size=1, resume=[2])
def test_untrained_at_another_size(world, bug):
    """Within round-off. The unsaved copy gets other values here, and is still not lost."""
    model, batches = setting()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    scratch, wrapped = copy.deepcopy(model).bfloat16(), DistributedDataParallel(model)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.001), 0
    if (path := world.tmp_path / "last.pt").exists():
        state, first = torch.load(path), 2
        model.load_state_dict(state["model"])
        average.n_averaged += first
        if bug != "average":
            average.load_state_dict(state["average"])
    dist.barrier()
    for step in range(first, STEPS):
        train(wrapped, optimizer, batches[step, world.rank :: world.size])
        average.update_parameters(model)
        scratch.load_state_dict(model.state_dict())
        if step == 1 and world.rank == 0:
            save({"model": model.state_dict(), "average": average.state_dict()}, path)


@planted(removes_first="the checkpoint of step 1 was lost")
@pytest.mark.distributed(world_size=1, resume=True)
def test_rotation(world, bug):
    model, batches = setting()
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
    if saved := sorted(world.tmp_path.glob("*.pt")):
        model.load_state_dict(torch.load(saved[-1]))
        first = int(saved[-1].stem)
    for step in range(first, STEPS):
        train(model, optimizer, batches[step])
        if step < STEPS - 1:
            for old in world.tmp_path.glob("*.pt") if bug == "removes_first" else ():
                old.unlink()
            save(model.state_dict(), world.tmp_path / f"{step + 1}.pt")
            (world.tmp_path / f"{step}.pt").unlink(missing_ok=True)


@planted(no_commit="mixes the weights of two steps", own_choice="hung")
@pytest.mark.distributed(world_size=2, resume=True)
def test_shards(world, bug):
    """Each rank has a layer of its own, and a file for it."""
    model, batches = setting()
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0

    def path(step, rank=world.rank):
        return world.tmp_path / f"{step * (bug != 'no_commit')}-{rank}.pt"

    needed = [world.rank] if bug == "own_choice" else range(world.size)
    if saved := [step for step in (1, 2) if all(path(step, rank).exists() for rank in needed)]:
        state = torch.load(path(saved[-1]))
        model.load_state_dict(state["model"])
        first = state["step"]
    if bug == "no_commit":
        dist.broadcast_object_list(steps := [first])
        first = steps[0]
    dist.barrier()
    for step in range(first, STEPS):
        train(model, optimizer, batches[step].chunk(world.size)[world.rank])
        dist.barrier()
        if step < (1 if bug == "own_choice" else 2):
            save({"model": model.state_dict(), "step": step + 1}, path(step + 1))


@planted(early_pointer="raised FileNotFoundError", live_tensors="has the weights of step")
@pytest.mark.distributed(world_size=1, resume=True)
def test_thread(world, bug):
    model, batches = setting()
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
    path, pointer = world.tmp_path / "1.pt", world.tmp_path / "done"
    if pointer.exists():
        model.load_state_dict(torch.load(path))
        first = 1

    def write(state):
        save(state, path)
        pointer.touch()

    saver = None
    for step in range(first, STEPS):
        train(model, optimizer, batches[step])
        if step == 0:
            state = model.state_dict()
            if bug != "live_tensors":
                state = {name: each.clone() for name, each in state.items()}
            (saver := threading.Thread(target=write, args=[state])).start()
            if bug == "early_pointer":
                pointer.touch()
    if saver:
        saver.join()


@planted(epoch="lost its place in the data", batch_per_rank="on 1 rank lost its place")
@pytest.mark.distributed(world_size=2, resume=[2, 1])
def test_loader(world, bug):
    inner, batches = setting()
    model = DistributedDataParallel(inner)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
    size = 3 if bug == "batch_per_rank" else 6 // world.size
    loader = DataLoader(batches[0], size, sampler=DistributedSampler(batches[0]))
    if (path := world.tmp_path / "last.pt").exists():
        inner.load_state_dict(torch.load(path))
        first = 1
    for count, epoch in enumerate(range(first, STEPS)):
        loader.sampler.set_epoch(count if bug == "epoch" else epoch)
        train(model, optimizer, next(iter(loader)))
        if epoch == 0 and world.rank == 0:
            save(inner.state_dict(), path)


@planted(early_pointer="raised Checkpoint")
@pytest.mark.distributed(world_size=2, resume=True)
def test_async_save(world, bug):
    model, batches = setting()
    fully_shard(model)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
    group, pointer, saving = dist.new_group(), world.tmp_path / "done", None
    if pointer.exists():
        dcp.load(model.state_dict(), checkpoint_id=world.tmp_path / "1")
        first = 1
    for step in range(first, STEPS):
        train(model, optimizer, batches[step].chunk(world.size)[world.rank])
        if step == 0:
            folder = world.tmp_path / "1"
            saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=group)
        if saving and step == STEPS - 1:
            saving.result()
        if saving and world.rank == 0 and step == (0 if bug == "early_pointer" else STEPS - 1):
            pointer.touch()


@planted(two_files="has the weights of step 2")
@pytest.mark.distributed(world_size=1, resume=True)
def test_safetensors(world, bug):
    safetensors = pytest.importorskip("safetensors.torch")
    model, batches = setting()
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0

    def path(step):
        return world.tmp_path / f"{step * (bug != 'two_files')}.safetensors"

    if (pointer := world.tmp_path / "step.pt").exists():
        model.load_state_dict(safetensors.load_file(path(first := torch.load(pointer))))
    for step in range(first, STEPS):
        train(model, optimizer, batches[step])
        if step < STEPS - 1:
            safetensors.save_file(model.state_dict(), path(step + 1))
            save(step + 1, pointer)
