"""Races and wrong layouts fail every run, and the legal programs that look like them do not."""

import re
from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

RACES = Path(__file__).parent / "scenarios" / "races.py"
LAYOUTS = RACES.with_name("layouts.py")


@pytest.fixture(scope="module")
def races():
    return run_disttest(RACES)


def test_every_use_of_an_output_in_flight_fails(races):
    uses = [case for name, case in races.cases.items() if name.startswith("test_bug_output_used")]
    call = marked_line(RACES, "test_bug_output_used", "call")
    assert len(uses) == 9, races.output
    for case in uses:
        assert case.first_line.startswith("ranks 0-1: BufferRace"), races.output
        assert case.first_line.endswith(f"{call}, which is still in flight")


@pytest.mark.parametrize(
    ("test", "ranks", "words"),
    [
        ("send_buffer_reused", "rank 1", "`zero_` writes the input of the isend"),
        ("half_sent_half_received", "ranks 0-1", "`sum` reads the output of the irecv"),
        ("step_before_the_gradients_are_reduced", "ranks 0-1", "via torch's SGD.step"),
        ("wait_for_the_other_call", "ranks 0-1", "`add_` reads the output of the all_reduce"),
    ],
)
def test_a_race_names_the_ranks_and_the_line(races, test, ranks, words):
    start, _, rest = races[f"test_bug_{test}"].first_line.partition(
        marked_line(RACES, f"test_bug_{test}")
    )
    assert start.startswith(f"{ranks}: BufferRace at ")
    assert words in rest


@pytest.mark.parametrize(
    "test",
    [
        *("started_by", "read_in_a_thread", "after_a_callback", "callback_uses_another_call"),
        *("collected_but_not_waited", "dropped_future", "later_hook_of_a_backward_pass"),
        *("index_into_the_part_in_flight", "oldest_of_many_calls", "then_a_caught_error"),
    ],
)
def test_a_race_is_seen_however_the_call_and_the_use_are_made(races, test):
    reports = races.not_passed(f"test_bug_{test}")
    assert reports.keys() == {name for name in races.cases if f"test_bug_{test}" in name}
    for report in reports.values():
        place, _, _ = report.partition(marked_line(RACES, f"test_bug_{test}"))
        assert re.fullmatch(r"ranks 0-1: BufferRace at \S*", place), report


def test_what_only_looks_like_a_race_passes(races):
    assert races.not_passed("test_legal") == {}


def test_a_layout_is_blamed_exactly_when_the_backend_gives_wrong_data():
    run = run_disttest(LAYOUTS, "--tb=line")
    blamed = {name for name, case in run.cases.items() if "the layout makes" in case.first_line}
    wrong = {name for name, case in run.cases.items() if "the data is wrong" in case.text}
    refused = {
        name for name, case in run.cases.items() if case.first_line.endswith("be contiguous")
    }
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}
    assert blamed == wrong
    assert "test_layout[broadcast-gaps-all-gloo-w2]" in wrong
    assert "test_layout[all_reduce-permuted-all-gloo-w2]" in passed
    assert "test_layout[send-gaps-all-gloo-w2]" in refused
    assert wrong | refused | passed == set(run.cases)
    one_rank = run["test_layout[all_reduce-permuted-one_rank-gloo-w2]"].first_line
    assert one_rank.startswith("rank 1: InvalidArgument")
    assert one_rank.endswith("has strides [8, 1, 2, 4], but rank 0's is contiguous")
