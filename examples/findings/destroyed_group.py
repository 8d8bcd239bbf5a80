"""A group is used after it has been destroyed."""

import torch
import torch.distributed as dist

REPORT = "ranks 0-1: ProcessGroupNotFound: all_reduce on a group that has been destroyed"


def test_bug():
    group = dist.new_group()
    dist.barrier()
    dist.destroy_process_group(group)
    dist.all_reduce(torch.ones(1), group=group)  # BUG


def test_fixed():
    group = dist.new_group()
    dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    dist.destroy_process_group(group)
