"""The checks of replicas and data work behind accelerate, the Trainer, Lightning and Fabric."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "training.py"


@pytest.fixture(scope="module")
def run():
    options = ("--case-timeout=100", "-Werror::disttest.CollectiveWarning")
    return run_disttest(SCENARIO, *options, env={"HF_HUB_OFFLINE": 1})


def test_correct_training_passes(run):
    assert run.not_passed("test_legal") == {}


@pytest.mark.parametrize(
    ("test", "kind", "line", "words"),
    [
        ("accelerate_round_ddp", "ReplicaMismatch", ("train", "forward"), "step 1: this forward"),
        ("accelerate_padding", "CollectiveWarning", (), "repeats 1 of the 7 samples"),
        ("accelerate_split_twice", "SamplerMismatch", (), "a DistributedSampler's share again"),
        ("accelerate_unseeded_split", "SamplerMismatch", (), "split different Subsets"),
        ("fabric_same_shuffle", "SameShuffle", (), "at epoch 0"),
        ("fabric_seed_by_rank", "SamplerMismatch", (), "rank 1 shuffles with seed 1338"),
        ("fabric_one_rank_steps", "ReplicaMismatch", ("train",), "step 1: it skipped that step"),
        ("lightning_rate", "ReplicaMismatch", ("fit",), "step 1: its learning rate was 0.2"),
        ("lightning_same_data", "SameData", ("fit",), "the same batches"),
        ("lightning_padding", "CollectiveWarning", ("fit",), "repeats 1 of the 3 samples"),
        ("lightning_own_shares_overlap", "SamplerMismatch", ("fit_on",), "overlap"),
        ("lightning_workers_repeat", "SameData", ("fit_on",), "the 2 workers"),
        ("trainer_round_ddp", "ReplicaMismatch", (), "step 1: this forward pass went round"),
        ("trainer_same_data", "SameData", ("run_trainer",), "the same batches"),
    ],
)
def test_a_bug_is_found_at_the_users_line(run, test, kind, line, words):
    case = run[f"test_{test}"]
    assert f": {kind} at " in case.first_line and words in case.first_line, case.text
    assert marked_line(SCENARIO, *line or [f"test_{test}"]) in case.first_line
