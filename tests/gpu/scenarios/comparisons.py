"""--same-as-one-rank and --check-resume on the rank's device. A name says what must be found.

The markers stand for the options, since a marked test fails if there was nothing to compare.
"""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def set_up(world):
    """The model, its optimizer, and this rank's share of each batch."""
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(4, 2).to(world.device))
    shares = torch.randn(2, 8, 4).chunk(world.size, dim=1)[world.rank].to(world.device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), shares


@pytest.mark.distributed(same_as_one_rank=True)
@pytest.mark.parametrize("finding", ["passed", "TrainingMismatch"])
def test_same_as_one_rank(world, finding):
    model, optimizer, shares = set_up(world)
    for batch in shares:
        optimizer.zero_grad()
        losses = model(batch).square()
        (losses.sum() if finding == "TrainingMismatch" else losses.mean()).backward()
        optimizer.step()


@pytest.mark.distributed(resume=True)
@pytest.mark.parametrize("finding", ["passed", "ResumeMismatch"])
def test_check_resume(world, finding):
    model, optimizer, shares = set_up(world)
    path, first = world.tmp_path / "last.pt", 0
    if path.exists():
        weights, momentum, first = torch.load(path, map_location=world.device)
        model.load_state_dict(weights)
        if finding != "ResumeMismatch":
            optimizer.load_state_dict(momentum)
    dist.barrier()
    for step in range(first, len(shares)):
        optimizer.zero_grad()
        model(shares[step]).square().mean().backward()
        optimizer.step()
        # One save, since each crash point starts CUDA and NCCL again.
        if world.rank == 0 and step == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), 1), path.with_suffix(".new"))
            os.replace(path.with_suffix(".new"), path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.distributed(same_as_one_rank=True)
@pytest.mark.parametrize("finding", ["NotChecked"])
def test_steps_in_a_cuda_graph(world, finding):
    model, optimizer, shares = set_up(world)
    model(shares[0]).square().mean().backward()
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    graph.replay()
