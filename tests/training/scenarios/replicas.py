"""Replicas, at world size 3. `test_bug_*` must fail, and `test_legal_*` must pass."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils._python_dispatch import TorchDispatchMode

from disttest._observer.training import history

pytestmark = pytest.mark.distributed(world_size=3)


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
    torch.manual_seed(dist.get_rank())
    return layers


def wrapped(**options):
    return DistributedDataParallel(network(), **options)  # made


def sgd(model, rate=0.1):
    return torch.optim.SGD(model.parameters(), lr=rate)


def backward(model):
    model.zero_grad()
    model(torch.randn(6, 6)).square().mean().backward()  # forward


def train(model, optimizer=None, steps=3, before_step=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        backward(model)
        if before_step(step) != "skip":
            optimizer.step()  # step


def on(rank, at, action):
    return lambda step: action() if (dist.get_rank(), step) == (rank, at) else None


def hybrid():
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    return fully_shard(network(), mesh=mesh)


def with_master_weights(rate):
    model = wrapped()
    masters = [each.detach().double() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for step in range(1, 4):
        optimizer.param_groups[0]["lr"] = rate(step)
        backward(model)
        for master, each in zip(masters, model.parameters(), strict=True):
            master.grad = each.grad.double()
        optimizer.step()  # step
        for master, each in zip(masters, model.parameters(), strict=True):
            each.data.copy_(master)


def own_zero(broadcasts):
    model = wrapped()
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters[dist.get_rank() :: 3], lr=0.1)
    for step in range(1, 5):
        backward(model)
        optimizer.step()  # step
        for number, each in enumerate(parameters if broadcasts(step) else ()):
            dist.broadcast(each.data, number % 3)


def with_own_hook(reduces):
    def hook(_, bucket):
        if reduces:
            dist.all_reduce(bucket.buffer())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    model = wrapped()
    model.register_comm_hook(None, hook)
    return model


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.data.div_(3))


def test_bug_gradient():
    model = wrapped()
    train(model, before_step=on(0, 2, lambda: model.module[2].bias.grad.mul_(-3).sum().item()))


def test_bug_rate(world):
    model = wrapped()
    hook = default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
    model.register_comm_hook(None, hook)
    train(model, sgd(model, 0.2 if world.rank == 2 else 0.1))


def test_bug_skipped_step():
    train(wrapped(), steps=4, before_step=on(1, 3, lambda: "skip"))


def test_bug_hybrid_rank_never_steps(world):
    model = hybrid()
    get_state_dict(model, optimizer := torch.optim.Adam(model.parameters()))
    train(model, optimizer, before_step=lambda _: world.rank == 1 and "skip")


def test_bug_master_weights(world):
    with_master_weights(lambda step: 0.2 if (world.rank, step) == (2, 2) else 0.1)


def test_bug_own_zero():
    own_zero(broadcasts=lambda step: step < 3)


def test_bug_round_ddp():
    model = wrapped()
    train(model, optimizer := sgd(model), steps=2)
    train(model.module, optimizer)


def test_bug_wrapper_is_discarded():
    train(wrapped().module)


def test_bug_no_sync_and_then_a_large_call():
    model = wrapped()
    with model.no_sync():
        train(model)
    dist.all_reduce(torch.ones(1000))


def test_bug_no_optimizer(world):
    backward(model := wrapped())
    weight = model.module[0].weight
    weight.data -= (0.2 if world.rank == 2 else 0.1) * weight.grad


def test_bug_changed_after_join(world):
    model = wrapped()
    with Join([model]):
        train(model, steps=1 + world.rank)
    if world.rank == 0:
        model.module[0].weight.data.mul_(2)


def test_bug_first_rank_loads_and_all_evaluate(world):
    model = wrapped()
    best = copy.deepcopy(model.state_dict())
    train(model)
    if world.rank == 0:
        model.load_state_dict(best)
    with torch.no_grad():
        model(torch.ones(2, 6))


def test_bug_first_rank_resumes(world):
    model = wrapped()
    if world.rank == 0:
        model.module[0].weight.data.zero_()
    train(model)


def test_bug_unfrozen_late():
    module = network()
    module[0].requires_grad_(False)
    model = DistributedDataParallel(module)
    train(model.requires_grad_(), steps=1)


def test_bug_unseeded():
    train(DistributedDataParallel(nn.Linear(6, 6), init_sync=False))


def test_bug_then_a_caught_error():
    test_bug_gradient()
    with pytest.raises((ValueError, RuntimeError)):
        dist.all_gather([torch.ones(1)], torch.ones(1))


def test_bug_long_run(monkeypatch):
    monkeypatch.setattr(history, "MOST_STATES", 32)
    monkeypatch.setattr(history, "_RECENT", 4)
    model = DistributedDataParallel(nn.Linear(6, 1))
    train(model, sgd(model, 1e-3), 240, on(1, 120, lambda: "skip"))


def test_unknown_own_hook():
    train(with_own_hook(reduces=False))


def test_raises_before_its_last_step():
    train(wrapped(), before_step=on(1, 3, lambda: 1 / 0))


@pytest.mark.distributed(allow=["ReplicaMismatch"])
def test_legal_since_it_is_allowed():
    test_bug_gradient()


def test_legal_own_hook_that_reduces():
    train(with_own_hook(reduces=True))


def test_legal_master_weights():
    with_master_weights(lambda _: 0.1)


def test_legal_own_zero():
    own_zero(broadcasts=lambda _: True)


def test_legal_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow, so not for each gang.

    model = wrapped()
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))


def test_legal_accumulation():
    optimizer = sgd(model := wrapped())
    for step in range(4):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(torch.randn(6, 6)).sum().backward()
        if step % 2:
            optimizer.step()


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_legal_training_alone_once_the_wrapper_is_gone(is_in_a_cycle):
    model = wrapped()
    model.itself = [model] * is_in_a_cycle
    train(model)
    model = model.module
    train(model)


def test_legal_wrapper_is_collected_at_different_times(world):
    model = wrapped()
    model.itself = [model]
    train(model)
    model = model.module
    if world.rank == 1:
        gc.collect()
    model.load_state_dict(network().state_dict())


def test_legal_gradients_averaged_by_hand():
    def average_gradients(_):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)

    model = wrapped()
    train(model.module, before_step=average_gradients)


def test_legal_join(world):
    model = wrapped()
    with Join([model]):
        train(model, steps=1 + world.rank)


def test_legal_local_sgd_of_torch():
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = wrapped()
    own, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, own, start_localSGD_iter=1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(3, warmup_steps=1)), 6)


@pytest.mark.parametrize("steps_after_the_last_average", [0, 1])
def test_legal_local_sgd_by_hand(steps_after_the_last_average):
    optimizer = sgd(model := wrapped())
    with model.no_sync():
        train(model, optimizer)
        average(model)
        train(model, optimizer, steps_after_the_last_average)


def test_legal_compressed_hook_that_does_not_average():
    model = wrapped()
    model.register_comm_hook(None, default_hooks.fp16_compress_wrapper(debugging_hooks.noop_hook))
    train(model)


def test_legal_power_sgd():
    model = wrapped()
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, steps=4)


def test_legal_first_rank_exports_an_average(world):
    model = wrapped()
    ema = AveragedModel(model.module)
    train(model, before_step=lambda _: world.rank == 0 and ema.update_parameters(model.module))
    with torch.no_grad():
        model(torch.ones(2, 6))
    if world.rank == 0:
        model.module.load_state_dict(ema.module.state_dict())


def test_legal_first_rank_exports_earlier_weights(world):
    train(model := wrapped())
    best = copy.deepcopy(model.state_dict())
    train(model)
    if world.rank == 0:
        model.load_state_dict(best)


def test_legal_frozen_tied_and_ignored(world):
    module = network()
    module[2].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    nn.init.constant_(module[2].bias, world.rank)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["2.bias"])
    train(DistributedDataParallel(module))


def test_legal_a_model_for_each_group(world):
    groups = [dist.new_group(each) for each in ([0, 2], [1])]
    train(wrapped(process_group=groups[world.rank == 1]))
    train(wrapped())


def test_legal_hybrid_sharding_and_a_cast():
    optimizer = sgd(model := hybrid())
    train(model, optimizer)
    model.double()  # This swaps the DTensors, which nothing else may refer to.


def test_legal_compiled_without_a_new_graph():
    class Doubled(nn.Linear):
        def forward(self, batch):
            return 2 * super().forward(batch)

    graphs, model = [], DistributedDataParallel(Doubled(6, 6))
    model = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    train(model)
    assert len(graphs) == 1


def test_legal_no_mode_sees_the_check_and_nothing_is_kept():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, model = [], wrapped()
    backward(model)
    optimizer = sgd(model)
    with Operators():
        optimizer.step()
    assert {each for each in seen if each.namespace == "aten"} == {torch.ops.aten.add_.Tensor}
    weight = weakref.ref(model.module[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("is_from_the_start", [False, True])
def test_bug_no_sync_around_a_load(is_from_the_start):
    model = wrapped()
    saved = [copy.deepcopy(model.state_dict())]
    with model.no_sync():
        train(model)
        saved = saved if is_from_the_start else [model.state_dict()]
        dist.broadcast_object_list(saved)
        model.load_state_dict(saved[0])
        train(model)


def load_first_ranks(world, model, weights):
    if world.rank == 0:
        torch.save(weights, world.tmp_path / "best.pt")
    dist.barrier()
    model.load_state_dict(torch.load(world.tmp_path / "best.pt"))


@pytest.mark.parametrize("best_step", [0, 2])
def test_bug_hidden_by_a_load(world, best_step):
    """The second is the last step, so that the load changes nothing on the first rank."""
    model, states = wrapped(), []
    train(model, optimizer := sgd(model), steps=1)
    for _ in range(3):
        train(model.module, optimizer, steps=1)
        states.append(copy.deepcopy(model.state_dict()))
    gathered(model.module(torch.ones(100, 6)).detach())  # An evaluation carries no weights.
    gathered(torch.ones(sum(each.numel() for each in model.parameters())))
    dist.all_gather_object([None] * world.size, {"loss": 0.5, "scores": torch.ones(100, 6)})
    load_first_ranks(world, model, states[best_step])


@pytest.mark.parametrize("is_pickled", [False, True])
def test_legal_drift_that_a_broadcast_ends(is_pickled):
    with (model := wrapped()).no_sync():
        train(model)
    if is_pickled:
        dist.broadcast_object_list(saved := [model.state_dict()])
        model.load_state_dict(saved[0])
    for each in () if is_pickled else model.parameters():
        dist.broadcast(each.data, 0)


def gathered(tensor):
    dist.all_gather(parts := [tensor.clone() for _ in range(dist.get_world_size())], tensor)
    return parts


@pytest.mark.parametrize("how", ["one by one", "flat", "pickled", "masked"])
def test_legal_drift_that_ends_with_one_ranks_gathered_weights(world, how):
    with (model := wrapped()).no_sync():
        train(model)
    weights = [each.data for each in model.parameters()]
    if how == "one by one":
        weights = [gathered(each)[1] for each in weights]
    elif how == "flat":
        flat = gathered(torch.cat([each.flatten() for each in weights]))[1]
        weights = flat.split([each.numel() for each in weights])
    elif how == "pickled":
        dist.all_gather_object(parts := [None] * world.size, weights)
        weights = parts[1]
    else:
        for each in (weights := [each * (world.rank == 1) for each in weights]):
            dist.all_reduce(each)
    for parameter, chosen in zip(model.parameters(), weights, strict=True):
        parameter.data.copy_(chosen.view_as(parameter))


def test_legal_adaptation_that_is_undone(world):
    train(model := wrapped())
    before = copy.deepcopy(model.state_dict())
    train(model.module)
    load_first_ranks(world, model, before)


def test_legal_local_sgd_that_loads_its_best(world):
    optimizer = sgd(model := wrapped())
    with model.no_sync():
        train(model, optimizer)
        average(model)
        train(model, optimizer)
    load_first_ranks(world, model, model.state_dict())


def one_by_one(gradients):
    for work in [dist.all_reduce(each, async_op=True) for each in gradients]:
        work.wait()


def flattened(gradients):
    dist.all_reduce(flat := torch.cat([each.flatten() for each in gradients]))
    for each, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        each.copy_(part.view_as(each))


def in_buckets(gradients):
    dist.all_reduce(torch.ones(3))
    flattened(gradients[:1])
    flattened(gradients[1:])


def train_by_hand(model, optimizer=None, reduce=one_by_one, before_step=lambda step: None):
    def reduce_first(step):
        reduce([each.grad for each in model.parameters() if each.grad is not None])
        return before_step(step)

    train(model, optimizer, before_step=reduce_first)


@pytest.mark.parametrize("reduce", [one_by_one, flattened, in_buckets])
def test_bug_by_hand_unseeded(reduce):
    train_by_hand(nn.Linear(6, 6), reduce=reduce)


def test_bug_by_hand_skipped_step():
    train_by_hand(network(), before_step=on(1, 2, lambda: "skip"))


def test_bug_by_hand_first_rank_loads(world):
    train_by_hand(model := network(), optimizer := sgd(model))
    if world.rank == 0:
        model.load_state_dict(network().state_dict())
    train_by_hand(model, optimizer)


def test_legal_by_hand_with_parameters_of_its_own(world):
    model = network()
    model.unused = nn.Parameter(torch.randn(2))
    model[0].bias.requires_grad_(False).fill_(world.rank)
    train_by_hand(model, reduce=flattened)


@pytest.mark.parametrize("how", ["same optimizer", "new optimizer", "no optimizer"])
def test_legal_by_hand_and_then_alone(how):
    optimizer = sgd(model := network())
    train_by_hand(model, optimizer)
    if how == "no optimizer":
        model[0].weight.data.normal_()
    else:
        train(model, optimizer if how == "same optimizer" else None)


def test_legal_by_hand_a_shard_of_equal_gradients(world):
    optimizer = torch.optim.SGD([shard := nn.Parameter(torch.randn(2))], 0.1)
    dist.all_reduce(gradient := torch.ones(6))
    shard.grad = gradient.chunk(3)[world.rank]
    optimizer.step()


def test_legal_by_hand_each_rank_steps_its_own_bias(world):
    model = network()
    train_by_hand(model, torch.optim.SGD([model[world.rank].bias], 0.1))


def test_legal_tensor_parallelism_whose_output_has_the_size_of_the_weight():
    optimizer = sgd(shard := nn.Linear(6, 6, bias=False))
    dist.all_reduce((output := shard(torch.ones(6, 6))).detach())
    output.sum().backward()
    optimizer.step()
