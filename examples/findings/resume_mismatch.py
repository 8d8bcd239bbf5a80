"""The checkpoint is overwritten in place, so a kill can leave half of it."""

import os

import pytest
import torch

REPORT = "rank 0: ResumeMismatch: after a kill when rank 0 had opened last.pt for writing"

pytestmark = pytest.mark.distributed(world_size=1, resume=True)


def train(path):
    """Resumes from the checkpoint if there is one, and yields the state after each step."""
    torch.manual_seed(0)
    model, batches, first = torch.nn.Linear(4, 1), torch.randn(2, 8, 4), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if path.exists():
        weights, first = torch.load(path)
        model.load_state_dict(weights)
    for step in range(first, len(batches)):
        optimizer.zero_grad()
        model(batches[step]).square().mean().backward()
        optimizer.step()
        yield model.state_dict(), step + 1


def test_bug(world):
    path = world.tmp_path / "last.pt"
    for state in train(path):
        torch.save(state, path)  # BUG


def test_fixed(world):
    path = world.tmp_path / "last.pt"
    for state in train(path):
        torch.save(state, f"{path}.new")
        os.replace(f"{path}.new", path)
