"""One rank makes a folder, and the others save into it without waiting for that."""

import torch
import torch.distributed as dist

REPORT = "rank 1: FileRace: but rank 0 makes the folder step_20"


def test_bug(world):
    folder = world.tmp_path / "step_20"
    if world.rank == 0:
        folder.mkdir()
    torch.save(torch.ones(2), folder / f"shard_{world.rank}.pt")  # BUG


def test_fixed(world):
    folder = world.tmp_path / "step_20"
    if world.rank == 0:
        folder.mkdir()
    dist.barrier()
    torch.save(torch.ones(2), folder / f"shard_{world.rank}.pt")
