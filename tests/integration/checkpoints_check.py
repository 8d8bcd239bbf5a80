"""Behind real frameworks, correct checkpoints pass and a race or a conflict is found."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "checkpoints.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--case-timeout=200", env={"HF_HUB_OFFLINE": 1})


def test_correct_code_passes(run):
    assert run.not_passed("test_legal") == {}
    assert run.not_passed("test_compiled") == {}


@pytest.mark.parametrize(
    ("test", "kind", "via"),
    [
        ("test_loads_what_the_trainer_may_not_have_saved", "FileRace", "Trainer.save_model"),
        ("test_each_rank_saves_its_own_safetensors", "FileRace", "safetensors's save_file"),
        ("test_loads_what_accelerate_may_not_have_saved", "FileRace", "Accelerator.save"),
        ("test_each_rank_exports_its_own_under_lightning", "FileRace", "torch's save"),
        ("test_fabric_shards_a_state_that_differs", "CheckpointConflict", "Fabric.save"),
    ],
)
def test_a_bug_is_found_at_the_users_line(run, test, kind, via):
    line = run[test].first_line
    assert f": {kind} at " in line and marked_line(SCENARIO, test) in line, run[test].text
    assert via in line
