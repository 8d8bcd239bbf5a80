"""What trainers use only on a GPU, under the default checks. A name says what must be found."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = pytest.mark.filterwarnings("error::disttest.CollectiveWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


def network(world):
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(world.device)


def train(world, model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8, device=world.device)).float().square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("finding", ["passed", "ReplicaMismatch"])
@pytest.mark.parametrize("fused", [False, True])
def test_float16_with_an_overflow_on_one_rank(world, fused, finding):
    model, scaler = DistributedDataParallel(network(world)), torch.GradScaler(world.device.type)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for step in range(12):
        optimizer.zero_grad()
        batch = torch.randn(4, 8, device=world.device)
        with torch.autocast(world.device.type, torch.float16):
            loss = (model if finding == "passed" else model.module)(batch).square().mean()
        scaler.scale(loss * 1e30 ** (step == world.rank == 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()


@needs_gpu
@pytest.mark.parametrize("finding", ["passed", "ReplicaMismatch"])
def test_sync_batch_norm(world, finding):
    model = DistributedDataParallel(network(world).append(nn.SyncBatchNorm(8).cuda()))
    if finding == "ReplicaMismatch":
        model = nn.Sequential(model, nn.Linear(8, 2).cuda())
    train(world, model, torch.optim.SGD(model.parameters(), 0.1))


@needs_gpu
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp1(world, strategy, offload):
    model = fsdp.FullyShardedDataParallel(
        network(world),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        cpu_offload=fsdp.CPUOffload(offload),
        use_orig_params=not offload,
        sync_module_states=True,
        device_id=world.device,
    )
    train(world, model, torch.optim.AdamW(model.parameters()))
    assert model.state_dict()["0.weight"].shape == (8, 8)


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=needs_gpu)])
def test_fsdp2(world, offload):
    model, mesh = network(world), dist.init_device_mesh(world.device.type, (world.size,))
    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for each in (model[0], model[2], model):
        fsdp.fully_shard(each, mesh=mesh, mp_policy=precision, offload_policy=policy)
    model[0].set_modules_to_forward_prefetch([model[2]])
    train(world, model, torch.optim.AdamW(model.parameters()))
    saving = dcp.async_save(
        model.state_dict(),
        checkpoint_id=world.tmp_path,
        process_group=dist.new_group(backend="gloo"),
    )
    train(world, model, torch.optim.AdamW(model.parameters()))
    saving.result()


def test_zero_with_compressed_gradients_and_checkpointing(world):
    model = DistributedDataParallel(network(world), gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    train(world, lambda x: checkpoint(torch.tanh, model(x), use_reentrant=False), optimizer)
    optimizer.consolidate_state_dict()


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled(world, mode):
    model = torch.compile(DistributedDataParallel(network(world)), mode=mode)
    train(world, model, torch.optim.AdamW(model.parameters()), steps=5)


@needs_gpu
def test_a_call_in_a_cuda_graph(world):
    dist.all_reduce(tensor := torch.ones(4, device=world.device))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, async_op=True).wait()
    for _ in range(2):
        graph.replay()
    assert tensor[0] == world.size**3


@needs_gpu
@pytest.mark.parametrize(("steps", "finding"), [(15, "passed"), (11, "ReplicaMismatch")])
def test_a_whole_step_in_a_cuda_graph(world, steps, finding):
    """DDP needs 11 steps first. After 15, the checks are due to read their checksums."""
    with torch.cuda.stream(torch.cuda.Stream()):
        model = DistributedDataParallel(network(world))
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
        train(world, model, optimizer, steps)
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train(world, model if finding == "passed" else model.module, optimizer, steps=1)
    for _ in range(3):
        graph.replay()


@needs_gpu
@pytest.mark.parametrize("finding", ["passed", "SameData"])
def test_batches_are_pinned_and_fetched_on_a_stream(world, finding):
    rows, stream = torch.linspace(0, 1, 256).view(32, 8), torch.cuda.Stream()
    model = DistributedDataParallel(network(world))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sampler = DistributedSampler(rows) if finding == "passed" else None
    for batch in DataLoader(rows, 4, sampler=sampler, num_workers=1, pin_memory=True):
        with torch.cuda.stream(stream):
            on_gpu = batch.to(world.device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        on_gpu.record_stream(torch.cuda.current_stream())
        model(on_gpu).sum().backward()
        optimizer.step()


@needs_gpu
@pytest.mark.parametrize("by", ["wait_stream", "event", "synchronize"])
def test_a_call_on_a_stream_of_its_own(world, by):
    tensor, stream = torch.ones(4, device=world.device), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        dist.all_reduce(tensor)
    if by == "wait_stream":
        torch.cuda.current_stream().wait_stream(stream)
    elif by == "event":
        stream.record_event().wait()
    else:
        stream.synchronize()
    assert tensor.sum() == 4 * world.size


@pytest.mark.parametrize("finding", ["Deadlock"])
@pytest.mark.parametrize("wait", ["item", "cpu", "nothing"])
def test_one_rank_has_a_batch_less(world, wait, finding):
    model = DistributedDataParallel(network(world))
    for _ in range(4 - world.rank):
        (loss := model(torch.ones(8, device=world.device)).sum()).backward()
        if wait != "nothing":
            getattr(loss, wait)()


@needs_gpu
@pytest.mark.parametrize("finding", ["AcceleratorError", "OutOfMemoryError"])
def test_one_rank_fails_on_the_gpu(world, finding):
    dist.all_reduce(tensor := torch.ones(4, device=world.device))
    if world.rank == 1 and finding == "AcceleratorError":
        tensor[torch.tensor([9], device=world.device)] = 0
    elif world.rank == 1:
        torch.empty(1 << 46, device=world.device)
    dist.all_reduce(tensor)


@needs_gpu
def test_a_tensor_on_the_cpu():
    with pytest.raises(RuntimeError, match="Move it there"):
        dist.all_reduce(torch.ones(1))
