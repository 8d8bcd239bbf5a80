"""An injected death is no failure, and one that never happens is."""

from pathlib import Path

import pytest

from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "injected.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--world-size=3")


@pytest.mark.parametrize(
    "test",
    [
        "test_kill_at_once",
        "test_kill_at_the_third_collective",
        "test_freeze",
        "test_delay",
        "test_next_test_has_no_fault",
        "test_bad_arguments",
        "test_needs_ranks",
    ],
)
def test_survivors_that_cope_pass(run, test):
    assert run[test].outcome == "passed", run[test].text


def test_the_next_phase_finds_what_a_killed_job_has_left(run):
    assert run.not_passed("test_kill_job[") == {}


@pytest.mark.parametrize(
    ("test", "start", "says"),
    [
        ("test_never_strikes", "rank 1: MissedFault", "never came to collective 2"),
        ("test_planned_by_another_rank_only", "rank 1: MissedFault", "did not make that call"),
        ("test_survivor_fails", "rank 2: AssertionError", "2 == 0"),
        ("test_survivor_does_not_cope", "rank", "lost the connection when rank 1 died"),
        ("test_another_rank_dies_too", "rank 2: ProcessFailure", "exited with code 0"),
        ("test_dies_otherwise_before_the_fault", "rank 1: ProcessFailure", "SIGKILL"),
        ("test_no_survivor", "ranks 0-2: NoSurvivor", "none could pass"),
        ("test_fails_after_kill_job", "rank 0: AssertionError", "1 == 3"),
        ("test_fails_beside_kill_job", "rank 2: AssertionError", "2 != 2"),
        ("test_kill_job_in_the_last_phase", "ranks 0-2: NoSurvivor", "the test's last phase"),
        ("test_kill_job_never_strikes", "rank 0: MissedFault", "never came to collective 2"),
        (
            "test_survivor_waits_for_neighbours_of_the_dead",
            "rank 3: Deadlock",
            "which ranks 0, 2 gave up when rank 1 died",
        ),
    ],
)
def test_a_planned_fault_excuses_nothing_else(run, test, start, says):
    assert run[test].outcome == "failed"
    assert run[test].first_line.startswith(start)
    assert says in run[test].first_line
