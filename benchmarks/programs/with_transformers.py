"""Tests of a project that imports transformers. COUNT of them fail, or else one passes."""

import os
from collections.abc import Iterator

import pytest
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

FAILURES = int(os.environ.get("COUNT", 0))


@pytest.fixture(scope="session", autouse=True)
def group() -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(FAILURES or 1))
def test(number: int) -> None:
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    logits = model(torch.ones(1, 4, dtype=torch.long)).logits.detach()
    dist.all_reduce(logits)
    assert logits.shape == (1, 4, 16)
    assert not FAILURES
