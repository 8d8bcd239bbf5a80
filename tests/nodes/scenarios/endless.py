"""A test that goes on until something happens to a host, and says when it has begun."""

from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.mark.xfail(reason="no mark may cover a lost host")
def test_endless():
    dist.barrier()
    Path("running").touch()
    while True:
        dist.barrier()


def test_never_reached():
    pass
