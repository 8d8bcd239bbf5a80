"""Data and backward passes, at world size 2. `test_bug_*` must fail, and `test_legal_*` pass."""

import contextlib
import copy
import dataclasses
import itertools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

ROWS = torch.linspace(0, 1, 64).view(16, 4)


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    torch.manual_seed(dist.get_rank())
    return layers


def wrapped():
    return DistributedDataParallel(network())


def sharded():
    model = network()
    fully_shard(model[0])
    return fully_shard(model)


def under_fsdp1(**options):
    policy, cpu = ModuleWrapPolicy([nn.Linear]), torch.device("cpu")
    return FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=cpu, **options)


def whole(rows=ROWS):
    return DataLoader(rows, batch_size=2)


def split(rows=ROWS, workers=0, **options):
    sampler = DistributedSampler(rows, **options)
    return DataLoader(rows, 2, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)


def train(model, loader, prepare=lambda batch: batch, before_step=lambda: None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:  # loop
        if (batch := prepare(batch)) is not None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            before_step()
            optimizer.step()


def evaluate(model, loader):
    total = torch.zeros(1)
    for batch in loader:  # loop
        with torch.no_grad():
            total += model(batch).sum()
    return total


def averaging(*parameters):
    return lambda: [dist.all_reduce(each.grad) for each in parameters]


def test_bug_same_data_with_noise_of_its_own():
    generator = wrapped()
    train(wrapped(), whole(), lambda batch: batch + generator(torch.randn(4)))


def test_bug_same_data_under_fsdp():
    rows = [{"x": row, "name": str(number)} for number, row in enumerate(ROWS)]
    train(sharded(), whole(rows), lambda batch: batch["x"].repeat(2, 1))


@dataclasses.dataclass(slots=True)
class Slots:
    x: torch.Tensor
    unset: int = dataclasses.field(init=False)


class Graphs(types.SimpleNamespace):
    """It can be called, as PyTorch Geometric's batches can."""

    def __getitem__(self, key):
        return getattr(self, key)

    def __call__(self):
        return vars(self).items()


def train_on_objects(kind, **options):
    loader = DataLoader(ROWS, 2, collate_fn=lambda rows: kind(x=torch.stack(rows)), **options)
    train(wrapped(), loader, lambda batch: batch.x)


def test_bug_same_data_in_slots():
    train_on_objects(Slots)


def test_bug_same_data_in_graphs():
    train_on_objects(Graphs)


@pytest.mark.parametrize("kind", [Slots, Graphs])
def test_legal_objects_of_split_data(kind):
    train_on_objects(kind, sampler=DistributedSampler(ROWS))


def test_bug_same_data_under_fsdp1():
    train(under_fsdp1(), whole())


def test_bug_split_by_seeds_under_fsdp1(world):
    train(under_fsdp1(use_orig_params=True), split(seed=world.rank))


def test_legal_fsdp1():
    train_epochs(model := under_fsdp1(use_orig_params=True), split(), range(2))
    evaluate(model, whole())


@pytest.mark.distributed(world_size=4)
def test_legal_fsdp1_in_pairs_that_share_their_data(world):
    model = under_fsdp1(process_group=dist.new_subgroups(2)[0])
    train(model, split(num_replicas=2, rank=world.rank % 2))


def test_bug_same_data_averaged_by_hand():
    model = network()
    train(model, whole(), before_step=averaging(*model.parameters()))


def test_bug_same_data_averaged_in_a_stack():
    def average():
        dist.all_reduce(stack := torch.stack([each.weight.grad for each in model]))
        for layer, gradient in zip(model, stack, strict=True):
            layer.weight.grad.copy_(gradient)

    model = network()
    optimizer = torch.optim.SGD([each.weight for each in model], lr=0.1)
    train(model, whole(), before_step=average, optimizer=optimizer)


@pytest.mark.distributed(world_size=3)
def test_bug_same_data_on_two_of_three(world):
    train(wrapped(), split(num_replicas=2, rank=world.rank % 2))


def test_bug_same_data_in_the_second_epoch():
    train(model := wrapped(), split())
    train(model, whole())


def train_on_two(model, shared, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for own, other in zip(split(-ROWS.repeat(2, 1)), shared, strict=True):  # loop
        optimizer.zero_grad()
        backward(lambda *inputs: model(*inputs).square().mean(), own, other)
        optimizer.step()


MIXES = {
    "concatenated": lambda loss, own, other: loss(torch.cat([other, own, -own])).backward(),
    "in_turn": lambda loss, own, other: (loss(own) + loss(other)).backward(),
    "accumulated": lambda loss, *batches: [loss(each).backward() for each in batches],
}


@pytest.mark.parametrize("mix", MIXES)
def test_bug_one_of_two_loaders_is_not_split(mix):
    train_on_two(wrapped(), whole(), MIXES[mix])


@pytest.mark.parametrize("mix", MIXES)
def test_legal_one_of_two_loaders_is_sliced(world, mix):
    def backward(loss, own, other):
        MIXES[mix](loss, own, other.chunk(2)[world.rank])

    train_on_two(wrapped(), whole(), backward)
    train_on_two(wrapped(), split(ROWS.repeat(2, 1) * torch.arange(32)[:, None]), MIXES[mix])


def test_legal_all_share_a_support_set():
    model = wrapped()
    model.module.forward = lambda own, support: nn.Sequential.forward(model.module, own) @ support.T
    train_on_two(model, whole(), lambda loss, own, support: loss(own / 2, support).backward())


def test_legal_a_validation_batch_in_each_step():
    def backward(loss, own, other):
        model.eval()
        loss(other)
        model.train()
        loss(torch.cat([own, -own])).backward()

    train_on_two(model := wrapped(), whole(), backward)


def test_legal_each_rank_takes_a_slice(world):
    train(wrapped(), whole(), lambda batch: batch.chunk(2)[world.rank])


@contextlib.contextmanager
def capture():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.setattr(torch.Tensor, "__int__", None)  # To read a value would spoil the capture.
        yield


def test_legal_steps_that_a_cuda_graph_captures():
    model = wrapped()
    with capture():
        train(model, torch.randn(40, 2, 4))
    evaluate(model, whole())


def test_legal_cuda_graph_of_an_evaluation_or_of_the_optimizer():
    model = wrapped()
    with capture(), torch.no_grad():
        model(ROWS)
    evaluate(model.module, whole())
    with capture():
        torch.optim.SGD(model.parameters()).step()
    train(model, split())


@pytest.mark.parametrize("warm_up", [split, whole])
def test_unknown_batches_of_replays(warm_up):
    train(model := wrapped(), warm_up())
    with capture():
        train(model, [ROWS])
    train(model, whole(), lambda batch: None)
    evaluate(model, [ROWS])


def test_legal_constant_data():
    train(wrapped(), whole(torch.ones(8, 4)))


def test_legal_all_validate_on_the_same_data():
    model, loader = wrapped(), split()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        train(model, loader)
        evaluate(model, whole())
        for batch in whole():  # With grad, and past DDP.
            model.module(batch)


def test_legal_statistics_come_from_a_loader_and_the_batches_do_not():
    mean = sum(batch.mean() for batch in whole())
    train(wrapped(), torch.randn(8, 2, 4) - mean)


def test_legal_tensor_parallelism():
    plan = {"0": tensor_parallel.ColwiseParallel(), "1": tensor_parallel.RowwiseParallel()}
    train(
        tensor_parallel.parallelize_module(network(), init_device_mesh("cpu", (2,)), plan), whole()
    )


def test_legal_one_tied_gradient_is_summed():
    model = network()
    train(model, whole(), before_step=averaging(model[0].weight))


def test_legal_sequence_parallelism_inside_the_model(world):
    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(context, given):
            dist.all_to_all_single(taken := torch.empty(given.shape), given.contiguous())
            return taken

        backward = forward

    model = network()
    model[0].register_forward_hook(lambda *passed: Exchange.apply(passed[-1]))
    train(DistributedDataParallel(model), whole())


def test_legal_pipeline(world):
    stage = pipelining.PipelineStage(network(), world.rank, 2, world.device)
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.SGD(stage.submod.parameters(), lr=0.1)
    for batch in whole():
        schedule.step(target=batch) if world.rank else schedule.step(batch)
        optimizer.step()


def test_bug_same_shuffle_of_new_samplers():
    model = sharded()
    for _ in range(2):
        train(model, split(), model)  # Two forward passes for each batch.


def test_bug_same_shuffle_in_persistent_workers():
    model, loader = network(), split(workers=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        train(model, loader, optimizer=optimizer)


class OwnSampler:
    """No DistributedSampler, as timm's and MMEngine's are not."""

    def __init__(self, shuffle=True):
        self.shuffle, self.epoch = shuffle, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return torch.randperm(16, generator=torch.Generator().manual_seed(self.epoch)).tolist()

    def __iter__(self):
        return iter((self.order() if self.shuffle else range(16))[dist.get_rank() :: 2])


class ShufflesAnew(OwnSampler):
    """All its orders begin alike, as they may by chance."""

    passes = 0

    def order(self):
        self.passes += 1
        return [0, 1, *torch.arange(2, 16).roll(2 * self.passes).tolist()]


def noisy(rows):
    return torch.stack(rows) + torch.rand(())


def test_bug_same_shuffle_of_its_own_sampler_behind_a_transform():
    model, loader = wrapped(), DataLoader(ROWS, 2, sampler=OwnSampler(), collate_fn=noisy)
    for _ in range(2):
        train(model, loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_legal_samplers_of_its_own(workers):
    model, samplers = wrapped(), (OwnSampler(), OwnSampler(shuffle=False), ShufflesAnew())
    for sampler in samplers:
        loader = DataLoader(ROWS, sampler=sampler, num_workers=workers)
        for epoch in range(2):
            samplers[0].set_epoch(epoch)
            train(model, loader)


def test_legal_shuffles_that_only_look_repeated():
    model, loader, validation, ordered = wrapped(), split(), split(-ROWS), split(shuffle=False)
    train(wrapped(), loader)
    train(model, [next(iter(loader))])
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        train(model, loader, before_step=lambda: evaluate(model.module, validation))
        train(model, ordered)
        train(model, split(ROWS + 1 + epoch))


def train_epochs(model, loader, epochs):
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        train(model, loader)


def test_bug_padding():
    dist.all_reduce(evaluate(wrapped(), split(ROWS[:7], shuffle=False)))


def test_legal_padding_that_is_trained_on_or_cut_or_absent():
    model = wrapped()
    train(model, split(ROWS[:7]), lambda batch: dist.all_reduce(torch.ones(1)) or batch)
    dist.all_reduce(torch.ones(1))
    dist.all_gather_object([None] * 2, evaluate(model, split(ROWS[:7])))
    dist.all_reduce(evaluate(model, split(ROWS[:8])))
    dist.all_reduce(evaluate(model, split(ROWS[:7], drop_last=True)))


def skip(model, is_bad, logs=False):
    for number, batch in enumerate(torch.randn(6, 2, 4), 1):
        loss = model(batch).sum()  # forward
        if not is_bad(number):
            if logs:
                dist.all_reduce(loss.detach())
            loss.backward()


def test_bug_skip_and_finish(world):
    skip(wrapped(), lambda number: number == 2 or (world.rank, number) == (0, 4))


def test_bug_skip_of_the_last(world):
    skip(wrapped(), lambda number: (world.rank, number) == (1, 6))


def test_bug_skip_with_logging(world):
    skip(wrapped(), lambda number: (world.rank, number) == (1, 3), logs=True)
    dist.barrier()


def test_bug_skip_with_buffers(world):
    model = DistributedDataParallel(nn.BatchNorm1d(4))
    skip(model, lambda number: (world.rank, number) == (1, 3))


def test_bug_skip_under_fsdp(world):
    skip(sharded(), lambda number: (world.rank, number) == (1, 3))


def test_bug_skip_before_the_forward_pass(world):
    bad = iter([False, False, world.rank == 1, False])
    train(wrapped(), split(), lambda batch: None if next(bad) else batch)


def test_legal_all_skip():
    skip(wrapped(), lambda number: number == 3)


def test_bug_lone_call_after_all_skipped(world):
    skip(model := wrapped(), lambda number: number == 3)
    loss = model(ROWS).sum()
    if world.rank == 0:
        dist.broadcast(loss.detach(), 0)
    loss.backward()


def test_bug_same_data_after_a_teacher():
    teacher = torch.no_grad()(wrapped())
    train(wrapped(), whole(), lambda batch: batch + teacher(batch))


def test_bug_same_data_flattened_with_noise():
    train(wrapped(), whole(ROWS.view(16, 2, 2)), lambda batch: batch.flatten(1) + torch.randn(4))


def test_bug_same_data_trained_in_eval_mode():
    train(wrapped().eval(), whole())


def test_legal_batches_taken_in_turn(world):
    train(wrapped(), itertools.islice(whole(), world.rank, None, world.size))


def test_legal_indices_into_data_of_its_own():
    own, model = torch.randn(16, 4), wrapped()
    model.module.forward = lambda rows, _: nn.Sequential.forward(model.module, rows)
    for indices in whole(range(16)):
        model(own[indices], torch.randint(3, indices.shape)).sum().backward()


def test_legal_gradients_for_an_evaluation():
    train(model := wrapped(), loader := split())
    for each in (whole(), loader):
        for batch in each:
            model.eval()(batch).sum().backward()


def test_legal_epoch_that_is_replayed_from_a_checkpoint():
    model, loader = wrapped(), split()
    saved = copy.deepcopy(model.state_dict())
    for _ in range(2):
        model.load_state_dict(saved)
        train(model, loader)
