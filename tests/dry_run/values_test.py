"""A test that needs something from its peers gets no verdict from a dry run, and is told why."""

import pytest

from tests.dry_run.expectations import (
    SCENARIOS,
    assert_all_pass,
    assert_blames,
    assert_not_judged,
)
from tests.support.runs import marked_line, run_disttest

VALUES = SCENARIOS / "values.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(VALUES, "--backend=dry_run", "--world-size=2")


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("test_needs_sum", "needs a received value"),
        ("test_needs_sum_although_it_would_pass", "from the all_reduce at"),
        ("test_needs_branch", "(item, from the all_reduce"),
        ("test_needs_shape", "(nonzero, from the all_reduce"),
        ("test_needs_number_for_json", "needs a received value"),
        ("test_needs_object", "needs a received object (all_gather_object)"),
        ("test_needs_store", "store.get"),
        ("test_needs_file", "a file that another rank may write (model)"),
        ("test_needs_fault", "faults.kill"),
        ("test_needs_timing", "short timeout"),
        ("test_needs_error", "expects an error"),
        ("test_needs_value_in_a_thread", "needs a received value"),
        ("test_needs_value_on_one_rank_under_xfail", "on rank 1 at"),
    ],
)
def test_need_is_named_with_its_line(run, test, words):
    assert_not_judged(run, VALUES, test, words)


def test_order_of_a_threads_calls_is_not_judged(run):
    assert_not_judged(run, VALUES, "test_needs_a_thread_to_send", "thread", is_marked=False)


def test_run_that_could_judge_no_test_does_not_pass():
    run = run_disttest(VALUES, "--backend=dry_run", "-k", "test_needs_sum")
    assert (run["test_needs_sum"].outcome, run["dry_run"].outcome) == ("skipped", "error")
    assert run.code == 1 and "this run checked nothing" in run.output


def test_logging_and_own_values_need_nothing(run):
    assert_all_pass(run)


def test_end_of_the_run_counts_them(run):
    assert "disttest: dry_run could not judge 15 of the tests" in run.output


def test_test_that_no_other_backend_would_run_is_an_error(run):
    case = run["test_is_for_dry_runs_alone"]
    assert case.outcome == "error"
    assert "needs a received value" in case.text


def test_faults_that_need_no_value_are_still_found(run):
    assert_blames(run["test_deadlock_before_the_value"], "rank 1: Deadlock")
    test = "test_wrong_shape_of_a_received_tensor"
    assert_blames(run[test], "ranks 0-1: RuntimeError", marked_line(VALUES, test))
