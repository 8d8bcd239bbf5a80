"""Puts a framework on the test's device, so that its scenarios also run on a GPU."""

import os

import torch.distributed as dist


def on_cpu():
    return dist.get_backend() != "nccl"


def devices_of(world):
    """Lightning's arguments. Ranks that share a GPU are each a node to it."""
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return {
        "accelerator": world.device.type,
        "devices": devices,
        "num_nodes": world.size // devices,
    }
