"""One rank destroys its groups while the other still needs them."""

import torch.distributed as dist

REPORT = "rank 1: CommunicationError: finished and left its group while others were still using it"


def test_bug(world):
    group = dist.new_group()
    dist.barrier(group)
    if world.rank == 0:
        dist.barrier(group)  # BUG
    dist.destroy_process_group()


def test_fixed():
    group = dist.new_group()
    dist.barrier(group)
    dist.barrier(group)
    dist.destroy_process_group()
