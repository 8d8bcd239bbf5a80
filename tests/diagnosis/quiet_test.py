"""No check goes quiet: it finds the bug, or says that it could not look."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import PATIENCE, marked_line, run_disttest, user_environment

SCENARIO = Path(__file__).parent / "scenarios" / "quiet.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--world-size=3")


def first_lines(run, test):
    lines = [case.first_line for name, case in run.cases.items() if name.startswith(test)]
    assert lines, run.output
    return lines


@pytest.mark.parametrize(
    "test",
    [
        *("before_an_error", "after_an_error", "earlier_on_the_group_that_fails"),
        "of_another_kind_than_the_allowed",
    ],
)
def test_a_mismatch_is_not_excused(run, test):
    for line in first_lines(run, f"test_bug_{test}"):
        assert line.startswith("rank 1: InvalidArgument"), run.output
        assert marked_line(SCENARIO, "mismatch", "bug") in line


def test_every_unmatched_call_is_examined(run):
    for line in first_lines(run, "test_unmatched_beside_a_thread"):
        assert line.startswith("rank 0: UnfinishedWork"), run.output


def test_lines_in_opposite_orders_fail(run):
    for line in first_lines(run, "test_bug_opposite_orders") + first_lines(run, "test_bug_order"):
        assert line.startswith("rank 1: InvalidArgument") and "wrong partners" in line, run.output
    line = run["test_bug_opposite_orders"].first_line
    assert f"{marked_line(SCENARIO, 'share_count', 'count')} before " in line
    assert f"{marked_line(SCENARIO, 'share_loss', 'loss')}, and ranks 0, 2" in line


def test_ranks_that_gather_different_modules_fail(run):
    line = run["test_bug_different_experts"].first_line
    assert line.startswith("rank 2: InvalidArgument")
    assert line.endswith("is for right here, but for left on ranks 0-1")


def test_a_reduction_from_different_lines_is_only_a_warning(run):
    assert run["test_doubt_different_lines"].outcome == "passed"
    assert run.output.count("CollectiveWarning: ") == 1
    assert "CollectiveWarning: all_reduce pairs up calls from different lines" in run.output


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("ranks_in_another_order", "default group"),
        ("backend_object_of_no_group", "no record of this group's members"),
        ("group_written_in_python", "Lonely"),
    ],
)
def test_not_checked_names_the_check_the_reason_and_the_remedy(run, test, reason):
    case = run[f"test_unknown_{test}"]
    assert ": NotChecked" in case.first_line, case.text
    assert "could not check mismatches: " in case.first_line and reason in case.first_line
    assert "--allow NotChecked" in case.text.partition("What to try:")[2]


def test_what_is_legal_passes(run):
    assert run.not_passed("test_legal") == {}


def test_allowed_findings_are_counted_and_hide_nothing_else(run):
    assert "InvalidArgument" in run["test_legal_since_it_is_allowed"].properties["disttest_allowed"]
    assert "disttest: allowed findings: " in run.output
    line = run["test_allowed_finding_does_not_hide_an_assertion"].first_line
    assert line.startswith("rank 2: AssertionError")


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ("BufferRace,Deadlock", "Deadlock means that a rank did not pass"),
        ("bufferrace", "Did you mean BufferRace?"),
    ],
)
def test_a_kind_that_cannot_be_allowed_is_refused(kinds, words):
    run = run_disttest(SCENARIO, "--allow", kinds)
    assert (run.code, words in run.output) == (4, True), run.output


NEW_OPERATOR = """
import torch
LIBRARY = torch.library.Library("c10d", "FRAGMENT")
LIBRARY.define("all_shuffle_(Tensor x, __torch__.torch.classes.c10d.ProcessGroup group) -> ()")
LIBRARY.impl("all_shuffle_", lambda x, group: None, "CPU")
from disttest._torch import dispatcher
dispatcher.group_operators.cache_clear()  # As if torch had come with it.
"""
CALLS_IT = """
import torch, torch.distributed as dist
def test_calls_it(): torch.ops.c10d.all_shuffle_(torch.ones(1), dist.group.WORLD.boxed())
def test_does_not(): dist.barrier()
def test_races():
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    x.sum()
    work.wait()
"""


def test_an_unknown_operator_matters_only_to_the_test_that_calls_it(tmp_path):
    (tmp_path / "conftest.py").write_text(NEW_OPERATOR)
    (tmp_path / "new_test.py").write_text(CALLS_IT)
    run = run_disttest("--allow=BufferRace", cwd=tmp_path)
    assert list(run.outcomes.values()) == ["failed", "passed", "passed"], run.output
    assert "NotChecked at new_test.py:3" in run["test_calls_it"].first_line
    assert "all_shuffle_" in run["test_calls_it"].first_line


LONG_TEST = """
import os, torch, torch.distributed as dist
from disttest._trace.journal import _SEGMENT_ENTRIES

def test_race_then_many_calls():
    work = dist.all_reduce(x := torch.ones(4), async_op=True)
    x.div_(2)
    work.wait()
    print("x" * 1_000_000, flush=True)  # The controller blocks on this, and stops reading calls.
    for _ in range(_SEGMENT_ENTRIES + 1000):
        dist.group.WORLD.barrier()
    with open("done", "w"):
        pass
"""


def test_a_finding_outlasts_any_number_of_calls_that_nobody_reads(tmp_path):
    (tmp_path / "long_test.py").write_text(LONG_TEST)
    os.mkfifo(tmp_path / "done")
    command = [sys.executable, "-m", "disttest", "--world-size=1", "-s"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=user_environment(), stdout=subprocess.PIPE, text=True
    ) as launcher:
        (tmp_path / "done").read_text()
        output, _ = launcher.communicate(timeout=PATIENCE)
    assert "rank 0: BufferRace at long_test.py:7" in output
