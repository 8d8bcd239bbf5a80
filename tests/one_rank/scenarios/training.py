"""Tiny trainings, run with --same-as-one-rank. `# here` is the line to blame."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel
from torch.nn.parallel import DistributedDataParallel

import disttest
from disttest._record import recorder

marked = pytest.mark.distributed(same_as_one_rank=True)


def network(*middle, width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), *middle, nn.Linear(width, 8))


def train(model, share=(0, 1), before_step=None, steps=2, kind=torch.optim.SGD, lr=0.1):
    optimizer, dtype = kind(model.parameters(), lr), next(model.parameters()).dtype
    for batch in torch.randn(steps, 8, 8, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        loss = model(batch.to(dtype).chunk(share[1])[share[0]]).float().square().mean()
        loss.backward()
        if before_step:
            before_step()
        optimizer.step()  # here


def average(model, world, but=None):
    for name, each in model.named_parameters():
        dist.all_reduce(each.grad)
        each.grad /= 1 if name == but else world.size


class Split(nn.Module):
    """Two fused projections by columns, with a bias of zeros, and then one by rows."""

    def __init__(self, world, sums=True):
        super().__init__()
        torch.manual_seed(0)
        self.fused, self.out = nn.Linear(8, 1200), nn.Linear(600, 8, bias=False)
        self.sums = sums
        for layer, name, whole, dim, blocks in (
            (self.fused, "weight", self.fused.weight, 0, 2),
            (self.fused, "bias", torch.zeros(1200), 0, 2),
            (self.out, "weight", self.out.weight, 1, 1),
        ):
            parts = [each.chunk(world.size, dim)[world.rank] for each in whole.chunk(blocks)]
            setattr(layer, name, nn.Parameter(torch.cat(parts)))

    def forward(self, x):
        partial = self.out(F.glu(self.fused(x)))
        whole = partial.detach().clone()
        if self.sums:
            dist.all_reduce(whole)
        return whole + (partial - partial.detach())


class RunningMean(nn.Module):
    """Keeps the mean of what passes, on this rank or on all, and this rank's own as well."""

    def __init__(self, ranks=None):
        super().__init__()
        self.ranks = ranks
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("own", torch.zeros(8), persistent=False)
        self.register_buffer("samples", torch.tensor(0))

    def forward(self, x):
        self.own, self.samples = x.detach().mean(0), self.samples + len(x)
        mean = self.own / (self.ranks or 1)
        if self.ranks:
            dist.all_reduce(mean)
        self.mean = 0.9 * self.mean + 0.1 * mean
        return x


def test_no_training(world):
    dist.send(torch.ones(1), 0) if world.rank else dist.recv(torch.ones(1), 1)


def test_legal_plain_shards_in_bfloat16(world):
    train(Split(world).bfloat16(), kind=torch.optim.AdamW, lr=1e-3)


def test_legal_stages_with_new_names_and_a_tied_weight(world):
    first, tanh, last = network()
    last.weight = first.weight
    if world.size == 1:
        return train(nn.Sequential(first, tanh, last))

    class Stage(nn.Sequential):
        def forward(self, x):
            if world.rank:
                dist.recv(x, 0)
                x.requires_grad_().register_hook(lambda gradient: dist.send(gradient, 0) and None)
                return super().forward(x)
            dist.send((x := super().forward(x)).detach(), 1)
            x.register_hook(lambda gradient: dist.recv(got := gradient.clone(), 1) and got)
            return x

    stage = Stage(last) if world.rank else Stage(first, tanh)
    return train(stage, before_step=lambda: dist.all_reduce(first.weight.grad))


@pytest.mark.distributed(world_size=4)
def test_legal_fsdp_over_tensor_parallelism(world):
    model, side = network(width=600), round(world.size**0.5)
    mesh = init_device_mesh("cpu", (side, side), mesh_dim_names=("data", "model"))
    if world.size > 1:
        plan = {"0": tensor_parallel.ColwiseParallel(), "2": tensor_parallel.RowwiseParallel()}
        fully_shard(
            tensor_parallel.parallelize_module(model, mesh["model"], plan), mesh=mesh["data"]
        )
    train(model, (world.rank // side, side))


def test_legal_autocast_with_buffers_and_an_export(world):
    model = network(RunningMean(world.size))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        train(DistributedDataParallel(model), (world.rank, world.size))
    if world.rank == 0:
        model[0].weight.data *= 2


def test_legal_parameters_of_no_module_with_closures(world):
    for length in (2, 3):
        weight = torch.linspace(1, 2, length, requires_grad=True)

        def closure(weight=weight):
            (weight * torch.arange(4.0).chunk(world.size)[world.rank].sum()).sum().backward()
            dist.all_reduce(weight.grad)

        torch.optim.SGD([weight], 0.1).step(closure)


def test_initial_weights(world):
    train(Split(world if world.size == 1 else type(world)(**vars(world) | {"rank": 0})))


def test_data(world):
    train(DistributedDataParallel(network()), (world.rank, world.size**2))


def test_output(world):
    train(Split(world, sums=False))


def test_gradient(world):
    model = network()
    model.add_module("<b>", nn.Identity())
    model[1].register_forward_pre_hook(lambda *_: torch.rand(()) and None)  # As a LayerDrop of 0.
    model.add_module("<i>", nn.Linear(8, 8))
    train(model, (world.rank, world.size), lambda: average(model, world, but="2.weight"))


def test_clipping(world):
    model = Split(world)
    train(model, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))


def test_learning_rate(world):
    train(DistributedDataParallel(network()), (world.rank, world.size), lr=0.1 * world.size)


def test_lost_update_in_bfloat16(world):
    class Lazy(torch.optim.AdamW):
        def step(self):
            return super().step() if world.size == 1 else None

    train(network().bfloat16(), kind=Lazy, lr=3e-3)


def test_last_update_not_broadcast(world):
    def sharded(parameters, lr):
        return torch.optim.SGD(list(parameters)[world.rank :: world.size], lr)

    train(network(), steps=1, kind=sharded)


def test_shard_changed_at_the_end(world):
    """A slice of a mesh cannot name its ranks once the group is gone."""
    mesh = init_device_mesh("cpu", (world.size, 1), mesh_dim_names=("data", "model"))
    model, kept = fully_shard(network(), mesh=mesh["data"]), []
    train(model, kind=lambda *args: kept.append(torch.optim.SGD(*args)) or kept[0])
    if world.rank == 1:
        model[0].weight.to_local().data.zero_()
    dist.destroy_process_group()


def test_buffer(world):
    train(DistributedDataParallel(network(RunningMean())), (world.rank, world.size))


@pytest.mark.filterwarnings("error:Using `torch.compile")
def test_padding_takes_no_blame(world):
    model = torch.compiler.disable(network())
    optimizer, lengths = torch.optim.SGD(model.parameters()), [2, 5][world.rank :: world.size]
    model(nn.utils.rnn.pad_sequence([torch.ones(n, 8) for n in lengths], True))[
        :, :2
    ].sum().backward()
    average(model, world)
    optimizer.step()  # here


def test_steps(world):
    train(network(), steps=2 - world.rank)


def test_tracked(world):
    dist.all_reduce(total := torch.arange(8.0).chunk(world.size)[world.rank].sum())
    disttest.track(total=total, count=8 // world.size)  # here


@pytest.mark.distributed(allow="TrainingMismatch")
def test_allowed(world):
    disttest.track(size=world.size)


@pytest.mark.xfail(strict=True)
def test_expected(world):
    disttest.track(size=world.size)


def test_dropout(world):
    train(DistributedDataParallel(network(nn.Dropout())), (world.rank, world.size))


def test_unplaced(world):
    model = Split(world)
    nn.init.normal_(model.out.weight, std=0.01 * world.size)
    train(model)


def test_no_repeat(world):
    model = network()
    torch.manual_seed(os.getpid())
    nn.init.normal_(model[0].bias)
    train(model)


def test_no_repeat_of_a_tracked_value(world):
    train(network())
    disttest.track(load=2000 + torch.tensor(list(os.urandom(64))).float())


def test_nan(world):
    train(network(), lr=1e38, steps=3)


def test_infinity_in_a_large_tensor(world):
    disttest.track(logits=torch.full((100, 100), 1.0 * world.size).fill_diagonal_(-torch.inf))


def test_fewer_bits_than_one_rank(world):
    with torch.autocast("cpu", torch.bfloat16, world.size > 1, cache_enabled=False):
        train(network())


def test_own_generator(world):
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn(x.shape, generator=self.source)

    (noise := Noise()).source = torch.Generator().manual_seed(0)
    train(DistributedDataParallel(network(noise)), (world.rank, world.size))


def test_overflow(world):
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**16)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2 // world.size, 8))[:, 0].half().float().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def test_no_step_is_seen(world):
    optimizer = torch.optim.SGD((model := network()).parameters())
    model(torch.ones(8)).sum().backward()
    disttest.track(rate=optimizer.defaults["lr"])


def test_cuda_graph(world, monkeypatch):
    train(model := network())
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        train(model)


def test_chaos(world):
    class Chaos(nn.Module):
        def forward(self, x):
            return (1e3 * x).sin()

    train(network(Chaos()).bfloat16())


def test_too_large(world, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_STEPS", 2)
    train(network(), steps=10**5)


def test_needs_two_ranks(world):
    train(network())
    assert world.size == 2  # here


@marked
def test_marked_and_idle(world):
    pass
