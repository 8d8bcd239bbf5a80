"""The ranks reduce two metrics in opposite orders, so each gets a mix of both."""

import torch
import torch.distributed as dist

REPORT = "rank 1: InvalidArgument: wrong partners: it runs"


def reduce_loss():
    dist.all_reduce(torch.ones(1))


def reduce_accuracy():
    dist.all_reduce(torch.ones(1))  # BUG


def test_bug(world):
    metrics = [reduce_loss, reduce_accuracy]
    for reduce in metrics[:: -1 if world.rank else 1]:
        reduce()


def test_fixed():
    for reduce in [reduce_loss, reduce_accuracy]:
        reduce()
