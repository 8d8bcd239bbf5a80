"""Behind real frameworks, correct code passes and a bug is found at the user's own line."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "frameworks.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--case-timeout=100", env={"HF_HUB_OFFLINE": 1})


@pytest.fixture(scope="module")
def sanitized():
    return run_disttest(SCENARIO, "--sanitize", "-k", "test_legal", env={"HF_HUB_OFFLINE": 1})


@pytest.mark.parametrize("mode", ["run", "sanitized"])
def test_correct_code_passes(request, mode):
    run = request.getfixturevalue(mode)
    legal = {name: case for name, case in run.cases.items() if name.startswith("test_legal")}
    assert len(legal) == 3, run.output
    assert {name: case.text for name, case in legal.items() if case.outcome != "passed"} == {}
    assert "NotChecked" not in run.output
    assert "CollectiveWarning" not in run.output


@pytest.mark.parametrize(
    ("test", "via"),
    [
        ("test_gathers_on_the_main_process_only", "accelerate's Accelerator.gather_for_metrics"),
        ("test_computes_on_one_rank_beside_tensorboard", "torchmetrics's Metric."),
        ("test_saves_on_one_rank", "lightning's Trainer.save_checkpoint"),
    ],
)
def test_the_first_line_named_is_the_users_and_then_comes_the_library_call(run, test, via):
    line = run[test].first_line
    first_place = line.partition(" at ")[2].partition(", via ")
    assert ": Deadlock" in line, run[test].text
    assert first_place[0].endswith(marked_line(SCENARIO, test)), run[test].text
    assert first_place[2].startswith(via)
