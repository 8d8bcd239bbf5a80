"""DDP, FSDP2, tensor parallelism and pipelines pass a dry run, and their mistakes do not."""

import pytest

from tests.dry_run.expectations import (
    DRY,
    SCENARIOS,
    assert_all_pass,
    assert_blames,
    assert_not_judged,
)
from tests.support.doc_examples import write_examples
from tests.support.runs import marked_line, run_disttest

TRAINING = SCENARIOS / "training.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(TRAINING, *DRY)


def test_legal_training_passes(run):
    assert_all_pass(run)


@pytest.mark.parametrize(
    ("test", "start", "marked"),
    [
        ("test_ddp_with_one_step_more", "rank 2: Deadlock", "train"),
        ("test_ddp_under_a_mode_with_one_step_more", "rank 2: Deadlock", "train"),
        ("test_ddp_with_hook_and_one_step_more", "rank 2: Deadlock", "train"),
        ("test_ddp_with_transposed_weight", "rank 3: InvalidArgument", None),
        ("test_only_rank_0_gathers_a_weight", "rank 2: Deadlock: finished, with rank 0", None),
        ("test_meshes_differ", "rank 1: InvalidArgument", None),
    ],
)
def test_guilty_rank_and_line_are_named(run, test, start, marked):
    assert_blames(run[test], start, marked_line(TRAINING, marked or test))


def test_waits_inside_torch_are_followed(run):
    assert_blames(run["test_functional_calls_used_in_other_orders"], "rank 0: Deadlock")
    assert "Deadlock" in run["test_pipeline_with_one_microbatch_more"].first_line


@pytest.mark.parametrize(
    ("test", "words", "is_marked"),
    [
        ("test_needs_loss", "needs a received value", True),
        ("test_needs_sharded_weight", "needs a received value", True),
        ("test_needs_order_of_buckets", "DDP's buckets", False),
        ("test_needs_pipeline_shapes", "input_args and output_args", False),
    ],
)
def test_need_is_named(run, test, words, is_marked):
    assert_not_judged(run, TRAINING, test, words, is_marked)


def test_example_in_the_manual_passes(tmp_path):
    write_examples("simulation.md", tmp_path)
    run = run_disttest("mesh_test.py", "--backend=dry_run", "--world-size=16", cwd=tmp_path)
    assert run.outcomes == {"test_step[dry_run-w16]": "passed"}, run.output
