"""Backends that gloo stands in for: one for a device that is mocked, and one under NCCL's name."""

import torch
import torch.distributed as dist


def create(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


dist.Backend.register_backend("for_xpu", create, devices=["xpu"])
dist.Backend.register_backend("for_mtia", create, devices=["mtia"])
dist.Backend.register_backend("for_cuda", create, devices=["cuda"])
dist.Backend.register_backend("for_cpu", create, devices=["cpu"])
dist.Backend.register_backend("nccl-legacy", create, devices=["cuda"])
torch.xpu.device_count = lambda: 2
torch.xpu.set_device = lambda device: setattr(torch.xpu, "current_device", lambda: device.index)
