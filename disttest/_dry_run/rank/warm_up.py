"""Does once, before ranks are forked, the work that torch puts off until DTensor's first use."""

from __future__ import annotations

import contextlib
import sys
import warnings

import torch
import torch.distributed as dist

from disttest._config.environment import variables_set
from disttest._dry_run.rank.received import effect_of
from disttest._observer.tensor_uses import EveryOperator
from disttest._torch import fakes

_BACKEND = "disttest_warm_up"
# No mesh of a test's can be equal to one with these names.
_OUTER, _INNER = "disttest's outer", "disttest's inner"
# The flight recorder would keep this rank's number, and each fork would warn that it has another.
_NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}


def warm_up() -> None:
    """Runs a small sharded model and its optimizer, if the tests use DTensor. It may fail."""
    if "torch.distributed.tensor" not in sys.modules or not fakes.register_fake(_BACKEND):
        return
    hook = sys.excepthook
    with warnings.catch_warnings(), variables_set(_NO_RECORDER), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=1, world_size=4)
        try:
            # This also fills what torch and `Received` keep about each operator under a mode.
            with EveryOperator(lambda operator, *_: effect_of(operator)):
                _step()
        finally:
            dist.destroy_process_group()
    fakes.forget_sharding_decisions()
    fakes.spare_work_in_dtensor()
    sys.excepthook = hook


def _step() -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=(_OUTER, _INNER))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 4))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh[_INNER], plan)
    fully_shard(model, mesh=mesh[_OUTER])
    # No backward pass. On a CUDA build, even with no GPU, it starts autograd's threads, and then no
    # fork can run one (Engine::initialize_device_threads_pool in torch's autograd/engine.cpp).
    with torch.no_grad():
        model(torch.ones(2, 4)).sum()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(model.parameters()).step()
