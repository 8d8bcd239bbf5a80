"""For disttest, and for `torchrun -m pytest`, where the fixture has to make the group."""

from collections.abc import Iterator

import pytest
import torch.distributed as dist
from bodies import TESTS


@pytest.fixture(scope="session", autouse=True)
def group() -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", TESTS)
def test(name: str) -> None:
    TESTS[name]()
