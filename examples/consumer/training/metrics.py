"""Metrics over all ranks."""

import torch
import torch.distributed as dist


def global_mean(values: list[float], device: torch.device) -> float:
    """The mean of all ranks' values; ranks may hold different numbers of them."""
    totals = torch.tensor([sum(values), len(values)], dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()
