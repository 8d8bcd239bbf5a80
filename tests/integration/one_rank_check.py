"""--same-as-one-rank works behind accelerate, Lightning and the Hugging Face Trainer."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "one_rank.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--case-timeout=100", env={"HF_HUB_OFFLINE": 1})


@pytest.mark.parametrize("name", ["accelerate", "lightning", "trainer[legal-gloo-w2]"])
def test_correct_training_is_compared_and_passes(run, name):
    case = run[f"test_{name}"]
    assert case.outcome == "passed", case.text
    assert "disttest_same_as_one_rank" in case.properties


def test_a_bug_is_found_at_the_users_line(run):
    line = run["test_trainer[per_rank-gloo-w2]"].first_line
    assert "TrainingMismatch" in line and "step 1: the gradients differ from the loss" in line
    assert marked_line(SCENARIO, "test_trainer") in line
