"""A pass means that every rank passed, and a failure names the rank, the line and the cause."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "verdicts.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--world-size=3")


@pytest.mark.parametrize(
    ("test", "start", "says"),
    [
        ("test_raises", "rank 1: KeyError", "weights"),
        ("test_raises_while_peers_sleep", "rank 2: AssertionError", "2 != 2"),
        ("test_unwraps_a_group", "rank 1: ValueError", "no weights"),
        ("test_own_os_error", "rank 1: FileNotFoundError", "absent"),
        ("test_segfaults", "rank 2: ProcessFailure", "SIGSEGV"),
        ("test_sys_exit", "rank 1: SystemExit", "0"),
        ("test_os_exit", "rank 2: ProcessFailure", "exited with code 0"),
        ("test_every_rank_exits", "rank", "exited with code 0"),
        ("test_forked_child_outlives_the_test", "rank 1: ProcessFailure", "exited with code 0"),
        ("test_skips_alone", "rank 1: PartialSkip", "not today"),
        ("test_skips_alone_and_the_rest_pass", "rank 0: PartialSkip", "ranks 1-2 did not"),
        ("test_skip_beside_a_failure", "rank 2: AssertionError", "2 != 2"),
        ("test_times_out", "rank 1: OperationTimeout", "timeout of 2 s"),
        ("test_ignores_every_signal_it_can", "rank 1: OperationTimeout", "timeout of 2 s"),
        ("test_all_fail_alike", "ranks 0-2: ValueError", "the same everywhere"),
        ("test_misuses_torch", "rank 1: RankOutOfBounds", "7"),
        ("test_fails_before_a_collective_teardown", "rank 1: AssertionError", "1 != 1"),
        ("test_xfail_of_another_kind", "rank 1: ValueError", ""),
        ("test_xfail_of_another_kind_than_a_crash", "rank 1: ProcessFailure", "SIGABRT"),
        ("test_xfail_before_another_rank_fails", "rank 2: AssertionError", "2 != 2"),
        ("test_xfail_and_a_crash_in_teardown", "rank 1: ProcessFailure", "during teardown"),
        ("test_xfail_and_an_exit_in_teardown", "rank 1: ProcessFailure", "code 0 during teardown"),
        ("test_xfail_and_a_sys_exit_in_teardown", "rank 1: SystemExit", "0"),
        ("test_subtest_skips_alone", "rank 1: PartialSkip", "skipped a subtest (not today)"),
        ("test_group_times_out_on_a_slow_rank", "rank 1: OperationTimeout", "waiting for it"),
        ("test_subtest_fails", "rank 1: AssertionError in subtest (size=", "(1, 2)"),
        ("test_unittest_fails", "rank 1: AssertionError", ""),
        ("test_unittest_subtest_fails", "rank 2: AssertionError in subtest [odd]", ""),
    ],
)
def test_the_first_line_names_the_rank_the_kind_and_the_line(run, test, start, says):
    case = run[test]
    assert case.outcome == "failed"
    assert case.first_line.startswith(start), case.text
    assert f"{marked_line(SCENARIO, test)}" in case.first_line
    assert says in case.first_line
    assert case.message == case.first_line


def test_a_rank_killed_after_its_last_collective_fails_the_test(run):
    case = run["test_killed_after_the_last_collective"]
    assert case.first_line.startswith("rank 1: ProcessFailure: killed by SIGKILL")
    assert "Its last operation was barrier" in case.text


@pytest.mark.parametrize(
    ("test", "fixture"),
    [("test_setup_fails", "breaks_in_setup"), ("test_teardown_fails", "breaks_in_teardown")],
)
def test_a_fixture_that_fails_on_one_rank_is_an_error(run, test, fixture):
    assert run[test].outcome == "error"
    assert run[test].first_line.startswith("rank 1: AssertionError")
    assert marked_line(SCENARIO, fixture) in run[test].first_line


def test_a_crash_counts_even_in_a_gang_that_the_test_has_broken(run):
    case = run["test_crash_in_the_teardown_of_a_broken_gang"]
    assert case.outcome == "error"
    assert case.first_line.startswith("rank 1: ProcessFailure")


def test_lost_connections_come_after_the_crash_as_consequences(run):
    before, _, after = run["test_segfaults"].text.partition("Consequences:")
    assert "ctypes.string_at(0)" in before
    assert ": CommunicationError at " in after
    assert "lost the connection when rank 2 died" in after


def test_a_typed_error_has_suggestions_and_the_users_own_has_none(run):
    assert "What to try:" in run["test_misuses_torch"].text
    assert "What to try:" not in run["test_raises"].text
    assert "InternalError" not in run.output


def test_tracebacks_show_the_users_code_and_not_the_harness(run):
    assert 'raise KeyError("weights")' in run["test_raises"].text
    for case in run.cases.values():
        assert "/_rank/" not in case.text
        assert "pluggy" not in case.text


def test_identical_failures_have_one_traceback(run):
    assert run["test_all_fail_alike"].text.count("E       ValueError") == 1


def test_a_skip_on_all_ranks_is_a_skip_with_its_reason(run):
    for test, reason in (("test_all_skip", "on every rank"), ("test_unittest_skips", "decorator")):
        assert run[test].outcome == "skipped"
        assert reason in run[test].message
        assert reason in run.output


def test_later_tests_are_unharmed(run):
    assert run["test_destroys_the_default_group"].outcome == "passed"
    assert run["test_after_all_that"].outcome == "passed"
    assert list(run.outcomes.values()).count("passed") == 3
    assert run.code == 1


@pytest.mark.parametrize(
    "test",
    [
        "test_xfail_on_one_rank",
        "test_xfail_after_the_last_collective",
        "test_xfail_by_crash",
        "test_xfail_in_the_last_phase",
        "test_unittest_expected_failure",
    ],
)
def test_xfail_applies_to_the_verdict_of_the_gang(run, test):
    assert run[test].outcome == "xfailed"


def test_an_expected_failure_that_never_comes_fails(run):
    assert "XPASS(strict)" in run["test_strict_xfail_passes"].first_line
    assert "Unexpected success" in run["test_unittest_unexpected_success"].first_line


def test_there_is_one_junit_case_for_each_test(run):
    assert len(run.cases) == SCENARIO.read_text().count("def test_")
    assert all(name.endswith("[gloo-w3]") for name in run.cases)


def test_a_failure_ends_with_a_command_that_reruns_it_alone(run):
    last_line = run["test_raises"].text.strip().splitlines()[-1]
    assert last_line.startswith("Rerun: disttest --world-size=3 ")
    again = run_disttest("--world-size=3", f"{SCENARIO}::test_raises[gloo-w3]")
    assert last_line.endswith("verdicts.py::test_raises[gloo-w3]'")
    assert again.outcomes == {"test_raises[gloo-w3]": "failed"}
