"""What one test leaves behind never fails the next, and costs new ranks only if it must."""

from pathlib import Path

import pytest

from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "leftovers.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--world-size=3")


def test_every_test_passes(run):
    assert set(run.outcomes.values()) == {"passed"}, run.output
    assert len(run.cases) == 14


@pytest.mark.parametrize(
    ("first", "second", "is_same_gang"),
    [
        ("test_leaves_a_group_on_some_ranks", "test_makes_a_group_among_members", True),
        ("test_held_first", "test_held_second", True),
        ("test_leaves_an_idle_daemon", "test_beside_that_daemon", True),
        ("test_leaves_a_thread_that_issues_calls", "test_after_that_thread", False),
    ],
)
def test_ranks_are_replaced_only_for_what_can_do_harm(run, first, second, is_same_gang):
    assert (run[first].properties["pid"] == run[second].properties["pid"]) is is_same_gang
