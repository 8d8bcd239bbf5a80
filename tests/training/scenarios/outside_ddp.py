"""Parameters that share an optimizer with DDP's. `test_bug_*` must fail, and the others pass."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.distributed(world_size=2)


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.logit_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, features):
        return features * self.logit_scale


def wrapped():
    return DistributedDataParallel(nn.Linear(4, 4))


def seeded_head():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(4, 2)


def sgd(*modules):
    return torch.optim.SGD([each for module in modules for each in module.parameters()], lr=0.1)


def train(model, head, *optimizers, exchange=lambda features: features, before_step=lambda: None):
    optimizers = optimizers or [sgd(model, head)]
    for _ in range(3):
        head(exchange(model(torch.randn(6, 4)))).square().mean().backward()
        before_step()
        for optimizer in optimizers:
            optimizer.step()  # step
            optimizer.zero_grad()


def gathered(features):
    return torch.cat(differentiable.all_gather(features))


def average(tensors):
    for each in tensors:
        dist.all_reduce(each.detach().div_(2))


def test_bug_head():
    train(wrapped(), seeded_head())


def test_bug_unseeded_head():
    train(wrapped(), nn.Linear(4, 2))


def test_bug_head_that_is_only_broadcast_and_a_loss_that_is_logged():
    model, head = wrapped(), nn.Linear(4, 2)
    for each in head.parameters():
        dist.broadcast(each.detach(), 0)
    losses = [torch.zeros(1), torch.zeros(1)]
    train(model, head, before_step=lambda: dist.all_gather(losses, torch.ones(1)))


def test_bug_head_after_get_state_dict():
    both = nn.Sequential(wrapped(), seeded_head())
    get_state_dict(both, optimizer := sgd(both))
    train(*both, optimizer)


def test_bug_temperature_of_a_contrastive_loss():
    train(wrapped(), Temperature(), exchange=lambda own: own @ gathered(own).T)


def test_bug_scale_in_no_module():
    model, scale = wrapped(), nn.Parameter(torch.ones(4))
    train(model, scale.mul, torch.optim.SGD([*model.parameters(), scale], lr=0.1))


def test_bug_unseeded_head_averaged_by_hand():
    head = nn.Linear(4, 2)
    train(wrapped(), head, before_step=lambda: average(each.grad for each in head.parameters()))


def test_bug_head_with_metrics():
    def measured(features):
        dist.all_gather([torch.empty(6, 4), torch.empty(6, 4)], features.detach())
        dist.all_reduce(torch.eye(2, dtype=torch.int64))
        return features

    train(wrapped(), seeded_head(), exchange=measured, before_step=lambda: average([torch.eye(2)]))


def test_bug_head_beside_a_comm_hook():
    model = wrapped()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, seeded_head())


def test_legal_head_with_its_own_wrapper():
    train(wrapped(), DistributedDataParallel(nn.Linear(4, 2)))


def test_legal_head_wrapped_for_one_rank():
    own, _ = dist.new_subgroups(1)
    train(wrapped(), DistributedDataParallel(nn.Linear(4, 2), process_group=own))


@pytest.mark.parametrize("make", [seeded_head, Temperature])
def test_legal_averaged_by_hand(make):
    head = make()
    train(wrapped(), head, before_step=lambda: average(each.grad for each in head.parameters()))


def test_legal_temperature_whose_gradient_is_the_same_everywhere():
    train(wrapped(), Temperature(), exchange=gathered)


@pytest.mark.parametrize("make", [seeded_head, lambda: nn.Linear(4, 2)])
def test_legal_classifier_that_is_split_by_class(world, make):
    head = make()
    train(wrapped(), head, exchange=lambda own: gathered(own) + world.rank)


def test_bug_split_classifier_that_returns_no_gradient(world):
    """Each sample's features then learn from one shard's classes alone."""

    def spliced(own):
        dist.all_gather(parts := [torch.empty(6, 4), torch.empty(6, 4)], own.detach())
        parts[world.rank] = own
        return torch.cat(parts)

    train(wrapped(), nn.Linear(4, 2), exchange=spliced)


class FlatGather(torch.autograd.Function):
    @staticmethod
    def forward(_, own):
        dist.all_gather(parts := [torch.empty(24), torch.empty(24)], own)
        return torch.cat(parts)

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient.chunk(2)[dist.get_rank()]


@pytest.mark.parametrize("gather", [gathered, FlatGather.apply], ids=["torchs", "own"])
def test_legal_split_classifier_whose_features_are_sent_flat(gather):
    train(wrapped(), nn.Linear(4, 2), exchange=lambda own: gather(own.flatten()).view(12, 4))


def test_legal_split_classifier_under_a_compiler():
    def gather(own):
        return functional.all_gather_tensor_autograd(own, 0, dist.group.WORLD) + 0

    train(wrapped(), nn.Linear(4, 2), exchange=torch.compile(gather, backend="aot_eager"))


@pytest.mark.parametrize("by", ["hand", "hook"])
def test_legal_split_classifier_that_returns_the_gradient_itself(world, by):
    model, head = wrapped(), nn.Linear(4, 2)
    optimizer = sgd(model, head)
    for _ in range(3):
        own, features = model(torch.randn(6, 4)), torch.empty(12, 4)
        dist.all_gather(list(features.chunk(2)), own.detach())
        features.requires_grad_()
        if by == "hook":
            features.register_post_accumulate_grad_hook(lambda each: average([each.grad]))
        head(features).square().mean().backward()
        average([features.grad] * (by == "hand"))
        own.backward(features.grad.chunk(2)[world.rank])
        optimizer.step()
        optimizer.zero_grad()


def test_legal_experts():
    def routed(own):
        tokens = differentiable.all_to_all_single(torch.empty(24), own.flatten())
        return tokens.view(6, 4)

    train(wrapped(), nn.Linear(4, 2), exchange=routed)


def test_legal_own_head_with_its_own_optimizer():
    model, head = wrapped(), nn.Linear(4, 2)
    train(model, head, sgd(model), sgd(head))


def test_legal_own_head_of_another_shape(world):
    train(wrapped(), nn.Linear(4, 2 + world.rank))


def test_legal_own_head_that_ddp_ignores():
    both = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(both, ["1.weight"])
    train(DistributedDataParallel(both), nn.Identity())


def test_legal_head_that_is_never_used():
    model = wrapped()
    train(model, nn.Identity(), sgd(model, nn.Linear(4, 2)))


def test_legal_zero_broadcasts_it():
    model, head = wrapped(), seeded_head()
    parameters = [*model.parameters(), *head.parameters()]
    train(model, head, ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1))


def test_legal_local_sgd_between_two_averages():
    model, head = wrapped(), seeded_head()
    optimizer = sgd(model, head)
    with model.no_sync():
        train(model, head, optimizer)
        average([*model.parameters(), *head.parameters()])
        train(model, head, optimizer)


def test_legal_training_alone_once_the_wrapper_is_gone():
    model, head = wrapped(), Temperature()
    optimizer, module = sgd(model, head), model.module
    train(model, head, optimizer, before_step=lambda: average([head.logit_scale.grad]))
    del model
    gc.collect()
    train(module, head, optimizer)


def test_legal_own_zero_that_leaves_the_bias_whole(world):
    model = wrapped()
    weight, bias = model.parameters()
    shard = nn.Parameter(weight.detach().flatten().chunk(2)[world.rank].clone())
    optimizer = torch.optim.SGD([shard, bias], lr=0.1)
    for _ in range(3):
        model.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        shard.grad = weight.grad.flatten().chunk(2)[world.rank]
        optimizer.step()
        dist.all_gather(list(weight.detach().flatten().chunk(2)), shard.detach())


def test_bug_head_in_the_second_of_two_optimizers():
    model, head = wrapped(), seeded_head()
    weight, bias = model.parameters()
    parts = [weight], [bias, *head.parameters()]
    train(model, head, *(torch.optim.SGD(each, lr=0.1) for each in parts))
