"""Tests of a project that imports transformers. There are COUNT, which fail if FAILS is 1."""

import os
from collections.abc import Iterator

import pytest
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

COUNT, FAILS = int(os.environ.get("COUNT", 1)), os.environ.get("FAILS") == "1"


@pytest.fixture(scope="session", autouse=True)
def group() -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(COUNT))
def test(number: int) -> None:
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    logits = model(torch.ones(1, 4, dtype=torch.long)).logits.detach()
    dist.all_reduce(logits)
    assert logits.shape == (1, 4, 16)
    assert not FAILS
