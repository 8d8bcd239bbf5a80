"""A dry run finds what is wrong with a schedule, and lets the legal ones that look alike pass."""

import pytest

from tests.dry_run.expectations import DRY, SCENARIOS, assert_all_pass, assert_blames
from tests.support.runs import marked_line, run_disttest

SCHEDULES = SCENARIOS / "schedules.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCHEDULES, *DRY)


def test_legal_schedules_pass(run):
    assert_all_pass(run)


def test_result_says_that_only_the_schedule_was_checked(run):
    assert " passed (schedule only)" in run.output.splitlines()[-1]
    assert "only the schedule" in run["test_legal_ring"].properties["disttest_dry_run"]


@pytest.mark.parametrize(
    ("test", "start"),
    [
        ("test_missing_rank", "rank 1: Deadlock: finished, with ranks 0, 2-3 waiting"),
        ("test_wrong_size", "rank 1: TensorShapeMismatch"),
        ("test_all_send_first", "ranks 0-3: Deadlock"),
        ("test_broadcast_needs_its_own_branch", "rank 3: Deadlock"),
        ("test_wrong_tag", "rank 1: Deadlock"),
        ("test_one_receive_too_many", "rank 0: Deadlock"),
        ("test_groups_in_other_orders", "rank 0: Deadlock"),
        ("test_waits_for_future_too_soon", "rank 0: Deadlock"),
        ("test_only_own_new_group", "ranks 2-3: InvalidArgument"),
        ("test_never_matched", "rank 2: UnfinishedWork"),
        ("test_dropped_handle", "rank 0: Deadlock"),
        ("test_wrong_output_size", "ranks 0-3: TensorShapeMismatch"),
        ("test_destroyed_group", "ranks 0-3: ProcessGroupNotFound"),
        ("test_one_rank_raises", "rank 2: KeyError"),
        ("test_one_rank_exits", "rank 3: ProcessFailure"),
        ("test_one_rank_skips", "rank 1: PartialSkip"),
        ("test_one_rank_makes_no_group", "rank 2: Deadlock"),
    ],
)
def test_guilty_rank_and_line_are_named(run, test, start):
    assert_blames(run[test], start, marked_line(SCHEDULES, test))


def test_exception_that_no_rank_would_reach_is_not_reported(run):
    case = run["test_raises_behind_a_deadlock"]
    assert_blames(case, "rank 3: Deadlock")
    assert "never reached" not in case.text


def test_peers_of_a_dead_rank_are_not_placed(run):
    assert "beyond what a dry run can tell" in run["test_one_rank_exits"].text


def test_report_says_which_sender_was_picked(run):
    assert "another order may end otherwise" in run["test_one_receive_too_many"].text


def test_output_of_the_guilty_rank_is_shown(run):
    assert "I am rank 2" in run.output


def test_xfail_covers_a_deadlock(run):
    assert run["test_expected_deadlock"].outcome == "xfailed"
