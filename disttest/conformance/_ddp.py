"""DistributedDataParallel on a slice of each batch trains like one process on all of it."""

from __future__ import annotations

import copy
import io
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from disttest.conformance._case import ConformanceCase, GroupView, Scope

_ROUNDS = 5
_RELOAD_AFTER_ROUNDS = (0, 3, _ROUNDS)


def _plain_model() -> nn.Module:
    middle = nn.Linear(10, 50)
    middle.bias.requires_grad_(False)
    model = nn.Sequential(
        nn.Linear(2, 10, bias=False),
        nn.ReLU(),
        middle,
        nn.ReLU(),
        nn.Linear(50, 4, bias=False),
        nn.Softmax(dim=1),
    )
    model.register_parameter("unused", nn.Parameter(torch.tensor([2, 2]), requires_grad=False))
    return model


def _norm_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 40, bias=False),
        nn.Unflatten(1, (4, 10)),
        nn.BatchNorm1d(4),
        nn.Flatten(),
        nn.Linear(40, 4, bias=False),
        nn.Softmax(dim=1),
    )


def _step(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> None:
    nn.functional.mse_loss(model(inputs), targets).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.add_(parameter.grad)
                parameter.grad = None


def _saved_and_loaded(case: ConformanceCase, model: nn.Module) -> nn.Module:
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded: nn.Module = torch.load(file, weights_only=False)
    case.assertEqual(loaded.state_dict(), model.state_dict(), 0, "the state after save and load")
    return loaded


def _trains_like_one_process(
    case: ConformanceCase,
    group: GroupView,
    /,
    baseline: nn.Module,
    local_batch: int,
    **placement: Any,
) -> None:
    # All ranks were seeded alike, so they draw the same weights, data and shuffles.
    batch = local_batch * len(group.members)
    inputs = torch.randn(batch, 2).to(group.device)
    targets = torch.randn(batch, 4).to(group.device)
    mine = slice(group.rank * local_batch, (group.rank + 1) * local_batch)

    baseline.to(group.device)
    replica = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(baseline))
    wrapped: nn.Module = DistributedDataParallel(replica, **placement)
    for rounds_done in range(_ROUNDS + 1):
        case.assertEqual(
            list(wrapped.parameters()),
            list(baseline.parameters()),
            f"the parameters after {rounds_done} rounds, against those of one process",
        )
        if rounds_done in _RELOAD_AFTER_ROUNDS:
            wrapped = _saved_and_loaded(case, wrapped)
        if rounds_done < _ROUNDS:
            _step(baseline, inputs, targets)
            _step(wrapped, inputs[mine], targets[mine])
            inputs = inputs[torch.randperm(batch)]


def _ways_to_name(device: torch.device) -> list[dict[str, Any]]:
    return [
        {"device_ids": [device.index]},
        {"device_ids": [device.index], "output_device": device.index},
        {"device_ids": [device], "output_device": device},
    ]


class TestDataParallel(ConformanceCase):
    """The cases for DistributedDataParallel."""

    def test_DistributedDataParallelCPU(self) -> None:
        self.check(Scope.WORLD, _trains_like_one_process, _plain_model(), 2)

    def test_DistributedDataParallel(self) -> None:
        self.require_gpu()
        for placement in _ways_to_name(self.world.device):
            self.check(Scope.WORLD, _trains_like_one_process, _plain_model(), 1, **placement)

    def test_DistributedDataParallel_SyncBatchNorm(self) -> None:
        self.require_gpu()
        for placement in _ways_to_name(self.world.device):
            self.check(Scope.WORLD, _trains_like_one_process, _norm_model(), 2, **placement)
