"""Models under DDP, FSDP2, tensor parallelism and pipelines, at world size 4."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode


def mlp(width=8):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8))


def train(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = model(torch.randn(4, 8)).sum()
        loss.backward()  # here
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.3f}")
    return loss


@pytest.mark.parametrize(
    "options",
    [{}, {"find_unused_parameters": True}, {"static_graph": True}, {"bucket_cap_mb": 1e-4}],
    ids=["plain", "unused", "static", "buckets"],
)
def test_legal_ddp(world, options):
    train(DistributedDataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(8)), **options))


def test_legal_compiled_ddp_with_hook(world):
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(torch.compile(model))


def test_legal_ddp_with_bfloat16_hook(world):
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    train(model)


def test_legal_ddp_with_sparse_gradients(world):
    model = DistributedDataParallel(nn.Embedding(8, 4, sparse=True))
    model(torch.tensor([world.rank])).sum().backward()


def test_ddp_with_one_step_more(world):
    train(DistributedDataParallel(mlp()), steps=4 if world.rank == 2 else 3)


def test_ddp_under_a_mode_with_one_step_more(world):
    with FlopCounterMode(display=False):
        train(DistributedDataParallel(mlp()), steps=4 if world.rank == 2 else 3)


def test_ddp_with_hook_and_one_step_more(world):
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    train(model, steps=4 if world.rank == 2 else 3)


def test_ddp_with_transposed_weight(world):
    DistributedDataParallel(nn.Linear(*((2, 4) if world.rank == 3 else (4, 2)), bias=False))  # here


def test_needs_order_of_buckets(world):
    class EitherWay(nn.ModuleList):
        def forward(self, x):
            for layer in self if world.rank else self[::-1]:
                x = layer(x)
            return x

    train(DistributedDataParallel(EitherWay([mlp(4), mlp(16)]), bucket_cap_mb=1e-4))


def test_needs_loss(world):
    assert train(DistributedDataParallel(mlp())).item() < 100  # here


def sharded():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp(), mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"])


def test_legal_fsdp_and_tensor_parallel(world):
    train(sharded(), steps=2)


def test_only_rank_0_gathers_a_weight(world):
    model = sharded()
    if world.rank == 0:
        model[0].weight.full_tensor()  # here


def test_needs_sharded_weight(world):
    assert sharded()[0].weight.full_tensor().abs().max() < 1  # here


def test_meshes_differ(world):
    init_device_mesh("cpu", (4, 1) if world.rank == 1 else (2, 2))  # here


def two_functional_calls(world):
    groups = [dist.new_group(), dist.new_group()]
    return (
        functional.all_reduce(torch.ones(2), "sum", g) for g in groups[:: 1 if world.rank else -1]
    )


def test_legal_functional_calls_in_other_orders(world):
    sum(list(two_functional_calls(world)))


def test_functional_calls_used_in_other_orders(world):
    sum(two_functional_calls(world))


def run_pipeline(world, kind, microbatches=4, is_static=True):
    loops = 2 if "Interleaved" in kind else 1
    count = loops * world.size

    def stage(index):
        given = torch.ones(2, 8, requires_grad=index > 0), torch.ones(2, 8, requires_grad=True)
        shapes = dict(zip(("input_args", "output_args"), given, strict=True)) if is_static else {}
        return pipelining.PipelineStage(nn.Linear(8, 8), index, count, world.device, **shapes)

    stages = [stage(index) for index in range(world.rank, count, world.size)]
    make = getattr(pipelining, f"Schedule{kind}")
    schedule = make(stages if loops > 1 else stages[0], microbatches, loss_fn=nn.MSELoss())
    batch = torch.randn(2 * microbatches, 8)
    inputs = [batch] if world.rank == 0 else []
    schedule.step(*inputs, target=batch if world.rank == world.size - 1 else None)


@pytest.mark.parametrize("kind", ["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"])
def test_legal_pipeline(world, kind):
    run_pipeline(world, kind)


def test_pipeline_with_one_microbatch_more(world):
    run_pipeline(world, "1F1B", microbatches=5 if world.rank == 2 else 4)


def test_needs_pipeline_shapes(world):
    run_pipeline(world, "GPipe", is_static=world.rank != 2)
