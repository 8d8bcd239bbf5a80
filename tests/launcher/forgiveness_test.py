"""Neither an xfail nor a retry hides another rank's own error or hang."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "forgiven.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--world-size=3")


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        ("test_xfail_beside_a_hang", "OperationTimeout"),
        ("test_xfail_beside_a_deadlock", "Deadlock"),
        ("test_xfail_beside_the_words_of_a_lost_peer", "RuntimeError"),
        ("test_xfail_and_a_hang_in_teardown", "OperationTimeout"),
        ("test_rerun_beside_an_error", "AssertionError"),
        ("test_rerun_beside_a_crash", "ProcessFailure"),
        ("test_rerun_beside_a_hang", "OperationTimeout"),
        ("test_rerun_and_an_error_in_teardown", "KeyError"),
    ],
)
def test_what_is_not_covered_comes_first(run, test, kind):
    case = run[test]
    assert case.outcome == "failed", run.output
    assert case.first_line.startswith(f"rank 1: {kind}"), case.text
    assert marked_line(SCENARIO, test) in case.first_line


@pytest.mark.parametrize("error", ["error0", "error1"])
def test_the_name_of_an_error_does_not_move_the_blame(run, error):
    line = run[f"test_own_timeout_error[{error}-gloo-w3]"].first_line
    assert line.startswith("rank 1: OperationTimeout")
    assert marked_line(SCENARIO, "test_own_timeout_error") in line


@pytest.mark.parametrize(
    ("prefix", "outcome", "count"), [("test_covered", "xfailed", 4), ("test_retried", "passed", 3)]
)
def test_mere_consequences_are_covered(run, prefix, outcome, count):
    found = [each for name, each in run.outcomes.items() if name.startswith(prefix)]
    assert found == [outcome] * count, run.output
