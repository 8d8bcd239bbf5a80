"""The checks of training, with the model on the rank's device. A name says what must be found."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

DATASET = torch.linspace(0, 1, 64).view(16, 4)


@pytest.mark.parametrize(
    "finding", ["passed", "ReplicaMismatch", "SameData", "SameShuffle", "FileRace"]
)
def test_trainer(world, finding):
    model = DistributedDataParallel(torch.nn.Linear(4, 2).to(world.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    sampler = DistributedSampler(DATASET)
    loader = DataLoader(DATASET, 2, sampler=None if finding == "SameData" else sampler)
    for epoch in range(2):
        sampler.set_epoch(0 if finding == "SameShuffle" else epoch)
        for batch in loader:
            optimizer.zero_grad()
            called = model.module if finding == "ReplicaMismatch" else model
            called(batch.to(world.device)).square().sum().backward()
            optimizer.step()
    if world.rank == 0:
        (world.tmp_path / "last").mkdir()
    if finding != "FileRace":
        dist.barrier()
    torch.save(model.state_dict(), world.tmp_path / "last" / f"{world.rank}.pt")


@pytest.mark.parametrize("finding", ["passed", "CheckpointConflict"])
def test_checkpoint(world, finding):
    key = "rank" if finding == "CheckpointConflict" else f"rank_{world.rank}"
    dcp.save({key: torch.tensor(world.rank, device=world.device)}, checkpoint_id=world.tmp_path)
