"""measure() counts alike on real ranks and in a dry run, and never gives a false zero."""

from pathlib import Path

import pytest
import torch

import disttest
from disttest.errors import ConfigurationError
from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "budgets.py"
CHOSEN = "gloo or sharding or (dry_run and accumulation and True)"


def test_on_each_backend():
    run = run_disttest(SCENARIO, "--backend=gloo,nccl_sim,dry_run", "-k", CHOSEN)
    assert len(run.cases) == 9 + 2 + 3, run.output
    assert run.not_passed("test_") == {}


def test_where_no_calls_are_seen_only_the_peak_is_given():
    with disttest.measure() as used:
        torch.ones(10)
    assert used.peak_memory == 40
    with pytest.raises(ConfigurationError, match="only in a test that runs on disttest's ranks"):
        used.count()
