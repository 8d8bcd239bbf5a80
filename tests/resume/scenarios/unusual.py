"""Ways to save that must pass, and tests that cannot be judged."""

import atexit
import copy
import os
import shutil
import subprocess
import tempfile
import time
from os import replace

import numpy
import pytest
import torch
import torch.distributed as dist

import disttest.faults

resumed = pytest.mark.distributed(world_size=1, resume=True)


def train(load, save, seed=0, first_weight=0):
    torch.manual_seed(seed)
    model, batches = torch.nn.Linear(2, 1, bias=False), torch.randn(2, 3, 2)
    model.weight.data += first_weight
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), load()
    if weights is not None:
        model.weight.data.copy_(torch.as_tensor(weights))
    for step in range(weights is not None, 2):
        optimizer.zero_grad()
        model(batches[step]).square().mean().backward()
        optimizer.step()
        if step == 0:
            save(model.weight.detach())
    return model


def loader(path):
    return lambda: numpy.load(path) if path.exists() else None


def saver(path):
    def save(weights):
        numpy.save(partial := path.with_name("partial.npy"), weights.numpy())
        replace(partial, path)

    return save


@resumed
def test_legal_temporary_file_numpy_and_link(world):
    def save(weights):
        descriptor, name = tempfile.mkstemp(dir=world.tmp_path)
        with os.fdopen(descriptor, "wb") as file:
            numpy.save(file, weights.numpy())
        replace(name, world.tmp_path / "1.npy")
        (world.tmp_path / "last").symlink_to(world.tmp_path / "1.npy")

    train(loader(world.tmp_path / "last"), save)


@resumed
def test_legal_folder_moved_in_and_copied(world, tmp_path):
    def save(weights):
        numpy.save(tmp_path / "1.npy", weights.numpy())
        shutil.rmtree(world.tmp_path / "moved", ignore_errors=True)
        tmp_path.rename(world.tmp_path / "moved")
        shutil.copyfile(world.tmp_path / "moved" / "1.npy", world.tmp_path / "copy")
        os.link(world.tmp_path / "copy", world.tmp_path / "last")
        shutil.rmtree(world.tmp_path / "moved")

    train(loader(world.tmp_path / "last"), save)


@pytest.mark.distributed(world_size=2, resume=True)
def test_legal_wait_for_a_file(world):
    """Only the polling shows that the marker comes after the other rank's file."""
    path, marker = world.tmp_path / "1.npy", world.tmp_path / "done"

    def load():
        weights = numpy.load(path) if marker.exists() else None
        if weights is None and world.rank == 0:
            path.unlink(missing_ok=True)
        dist.barrier()
        return weights

    def save(weights):
        if world.rank == 1:
            saver(path)(weights)
            return
        while not path.exists():
            time.sleep(0.001)
        marker.touch()

    train(load, save)


@pytest.mark.distributed(world_size=1, resume=[2])
def test_legal_first_weights_of_each_size(world):
    path = world.tmp_path / "1.npy"
    train(loader(path), saver(path) if world.size == 1 else id, first_weight=world.size)


@resumed
def test_bug_in_an_exit_handler(world):
    def save(weights):
        saver(path)(weights)
        atexit.register(path.write_bytes, path.read_bytes())

    train(loader(path := world.tmp_path / "1.npy"), save)


@resumed
def test_bug_in_when_it_tracks(world):
    def save(weights):
        saver(path)(weights)
        due.append(True)

    path, due = world.tmp_path / "1.npy", []
    train(loader(path), save)
    if due:
        disttest.track(accuracy=1)


@pytest.mark.distributed(world_size=2, resume=[1])
def test_bug_that_only_the_last_rank_tracks(world):
    is_resumed = (path := world.tmp_path / "1.npy").exists()
    dist.barrier()
    train(lambda: numpy.load(path) if is_resumed else None, id if world.rank else saver(path))
    if world.rank == world.size - 1:
        disttest.track(steps=2 - is_resumed)


@resumed
def test_kills_its_only_phase():
    disttest.faults.kill_job()


@resumed
def test_ends_the_session(world):
    if (path := world.tmp_path / "1.npy").exists() and path.stat().st_size:
        pytest.exit("enough")
    train(loader(path), lambda weights: numpy.save(path, weights.numpy()))


@pytest.mark.distributed(world_size=2, resume=True)
def test_races(world):
    train(lambda: None, lambda _: torch.save(world.rank, world.tmp_path / "1.pt"))


@resumed
def test_saves_nothing():
    train(lambda: None, lambda _: None)


@resumed
def test_saves_in_a_subprocess(world):
    train(lambda: None, lambda _: subprocess.run(["cp", __file__, world.tmp_path / "copy"]))


@resumed
def test_does_not_repeat(world):
    train(lambda: None, lambda _: (world.tmp_path / "log").write_text("1"), seed=os.getpid())


@resumed
def test_ending_does_not_repeat(world):
    path = world.tmp_path / "last.npy"
    train(loader(path), saver(path)).weight.data += os.getpid()


@pytest.mark.distributed(world_size=1)
def test_ordinary():
    assert dist.get_world_size() == 1


def train_with_copy(world, step_of_copy, step_of_save, update, restores):
    """The model has a copy, which `update` changes from the step in which it is made."""
    torch.manual_seed(0)
    model, batches, first = torch.nn.Linear(2, 1), torch.randn(step_of_save + 2, 3, 2), 0
    optimizer, other = torch.optim.SGD(model.parameters(), 0.1), None
    if (path := world.tmp_path / "last.pt").exists():
        weights, saved, first = torch.load(path)
        model.load_state_dict(weights)
        if restores:
            (other := copy.deepcopy(model)).load_state_dict(saved)
    for step in range(first, len(batches)):
        optimizer.zero_grad()
        model(batches[step]).square().mean().backward()
        optimizer.step()
        if step >= step_of_copy:
            other = other or copy.deepcopy(model)
            update(other, model, batches[step])
        if step == step_of_save:
            state = model.state_dict(), other.state_dict(), step + 1
            torch.save(state, partial := path.with_name("partial"))
            replace(partial, path)


def average(other, model, batch):
    other.weight.data.lerp_(model.weight.data, 0.1)


def average_and_call(other, model, batch):
    average(other, model, batch)
    other(batch)


def refresh(other, model, batch):
    other.load_state_dict(model.state_dict())


@torch.no_grad()
def evaluate(other, model, batch):
    refresh(other, model, batch)
    other(batch)


AVERAGES = {
    "still_equal": (0, 0, average),
    "called": (0, 2, average_and_call),
    "made_late": (4, 5, average),
}


@resumed
@pytest.mark.parametrize("how", AVERAGES)
def test_loses_its_average(world, how):
    train_with_copy(world, *AVERAGES[how], restores=False)


@resumed
@pytest.mark.parametrize("how", AVERAGES)
def test_legal_average(world, how):
    train_with_copy(world, *AVERAGES[how], restores=True)


@resumed
def test_legal_copy_for_an_evaluation_is_made_anew(world):
    train_with_copy(world, 0, 1, evaluate, restores=False)


@resumed
def test_legal_copy_for_an_export_is_made_after_the_last_step(world):
    torch.manual_seed(0)
    model, batches, other = torch.nn.Linear(2, 1), torch.randn(4, 3, 2), None
    optimizer, first = torch.optim.SGD(model.parameters(), 0.1), 0
    if (path := world.tmp_path / "last.pt").exists():
        model.load_state_dict(torch.load(path))
        first = 2
    for step in range(first, len(batches)):
        optimizer.zero_grad()
        model(batches[step]).square().mean().backward()
        optimizer.step()
        if step % 2:
            refresh(other := other or copy.deepcopy(model), model, None)
        if step == 1:
            torch.save(model.state_dict(), partial := path.with_name("partial"))
            replace(partial, path)


@resumed
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_legal_scripted_model(world):
    """TorchScript changes its kernels after a process's first calls."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
    scripted, batches = torch.jit.script(model), torch.randn(4, 8, 6)
    optimizer, first = torch.optim.SGD(model.parameters(), 0.1), 0
    if (path := world.tmp_path / "last.pt").exists():
        model.load_state_dict(torch.load(path))
        first = 3
    for step in range(first, len(batches)):
        optimizer.zero_grad()
        scripted(batches[step]).square().mean().backward()
        optimizer.step()
        if step == 2:
            torch.save(model.state_dict(), partial := path.with_name("partial"))
            replace(partial, path)


if not hasattr(torch.jit, "script"):  # From torch 2.16.
    del test_legal_scripted_model


def train_in_stages(world, restores_best):
    """A step of one model, two of another, and at the end the best weights of the second."""
    torch.manual_seed(0)
    models, batches = [torch.nn.Linear(2, 1) for _ in range(2)], torch.randn(3, 3, 2)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in models]
    best, first = None, 0
    if (path := world.tmp_path / "last.pt").exists():
        (weights, state), first = torch.load(path), 2
        models[1].load_state_dict(weights)
        optimizers[1].load_state_dict(state)
        best = weights if restores_best else None
    for step in range(first, len(batches)):
        model, optimizer = models[step > 0], optimizers[step > 0]
        optimizer.zero_grad()
        model(batches[step]).square().mean().backward()
        optimizer.step()
        if step > 0:
            best = best or copy.deepcopy(model.state_dict())
        if step == 1:
            torch.save((best, optimizer.state_dict()), partial := path.with_name("partial"))
            replace(partial, path)
    del optimizers, optimizer
    models[1].load_state_dict(best)


@resumed
def test_legal_begins_with_the_second_model(world):
    train_in_stages(world, restores_best=True)


@resumed
def test_loses_its_best_weights(world):
    train_in_stages(world, restores_best=False)


@resumed
def test_leaves_out_its_ending(world):
    """As Lightning does with its average of the weights, if no step is left."""
    torch.manual_seed(0)
    model, path = torch.nn.Linear(2, 1, bias=False), world.tmp_path / "last.npy"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if path.exists():
        model.weight.data.copy_(torch.as_tensor(numpy.load(path)))
        return
    model(torch.ones(2)).backward()
    optimizer.step()
    saver(path)(model.weight.detach())
    model.weight.data /= 2
