"""Classes built on torch's test cases run unchanged, with our verdicts."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "torch_cases.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO)


@pytest.mark.parametrize(
    "test",
    [
        "test_passes",
        "test_expected_exit",
        "test_expected_abort",
        "test_any_exit",
        "test_dtensor",
        "test_1_first",
        "test_2_same_processes",
        "test_4_after_a_failure",
        "test_has_its_own_world_size",
        "test_threads",
    ],
)
def test_passes(run, test):
    assert run.cases[test].outcome == "passed", run.cases[test].text


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        ("test_raises", "AssertionError"),
        ("test_segfaults_at_the_end", "ProcessFailure"),
        ("test_deadlocks", "Deadlock"),
        ("test_exits_silently", "ProcessFailure"),
        ("test_3_raises", "AssertionError"),
    ],
)
def test_failures_name_the_rank_and_the_line(run, test, kind):
    assert run[test].first_line.startswith(f"rank 1: {kind}"), run[test].text
    assert marked_line(SCENARIO, test) in run[test].first_line


def test_the_usual_exit_of_a_failed_rank_is_no_second_failure(run):
    assert "ProcessFailure" not in run["test_raises"].text


def test_exit_codes_must_be_the_expected_ones(run):
    assert "expects exit code 5" in run["test_expected_exit_that_never_comes"].first_line
    assert run["test_unexpected_exit"].first_line.startswith("rank 2: ProcessFailure")


def test_skips_keep_their_reasons(run):
    assert run["test_skip_code"].outcome == run["test_skip_exception"].outcome == "skipped"
    assert "Need at least 8" in run["test_skip_code"].message
    assert run["test_skip_exception"].message == "its own reason"


def test_a_file_that_spawns_its_own_ranks_runs_once(tmp_path):
    (tmp_path / "spawning_test.py").write_text(
        """
import os, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.barrier()

def test_spawns(tmp_path):
    assert "RANK" not in os.environ
    mp.spawn(work, (tmp_path / "store",), nprocs=2)
"""
    )
    run = run_disttest("--single-process", "--world-size=2,3", cwd=tmp_path)
    assert run.outcomes == {"test_spawns": "passed"}, run.output
