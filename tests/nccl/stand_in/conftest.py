"""Makes `--backend cpu:nccl-lazy` the stand-in, and its thread the GPU that torch waits for."""

import nccl_stand_in
import torch
import torch.distributed as dist


def create(store, rank, size, timeout):
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
    return nccl_stand_in.create(store, gloo)


def register(group, device, kind, backend, original=dist.ProcessGroup._register_backend):
    group._set_default_backend(kind)  # torch does not, for a custom backend named with a device.
    original(group, device, kind, backend)


dist.Backend.register_backend("nccl-lazy", create, devices=["cpu"])
dist.ProcessGroup._register_backend = register
torch.cuda.synchronize = lambda device=None: nccl_stand_in.synchronize()
torch.cuda.is_initialized = lambda: True
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.manual_seed_all = lambda seed: None
