"""An idle thread does not hold a verdict open, and one that will yet act raises no false alarm."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "threads.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO)


@pytest.mark.parametrize(
    "test",
    [
        *(
            f"test_deadlock_beside[{service}-gloo-w2]"
            for service in ("logging", "heartbeat", "server", "worker", "loop", "pool")
        ),
        "test_deadlock_in_a_thread",
        "test_async_save_on_one_rank",
    ],
)
def test_a_deadlock_is_found_without_the_timeout(run, test):
    line = run[test].first_line
    assert line.startswith("rank 1: Deadlock: finished, with rank 0 waiting in"), run[test].text
    assert marked_line(SCENARIO, test.partition("[")[0]) in line


def test_an_idle_thread_does_not_excuse_an_unmatched_call(run):
    case = run["test_unmatched_beside_an_idle_thread"]
    assert case.outcome == "failed"
    assert case.first_line.startswith("rank 0: UnfinishedWork")


def test_a_mismatch_is_certain_whatever_other_threads_do(run):
    case = run["test_mismatch_beside_a_thread_that_never_rests"]
    assert "mismatched collectives" in case.first_line
    assert "passed its timeout" not in case.text


def test_a_gang_that_looks_stuck_is_shown_with_the_thread_that_keeps_it_open(run):
    _, title, notice = run.output.partition("test_cannot_be_sure[gloo-w2] look stuck")
    table, _, thread = notice.partition("Thread 'helper' of rank 1 at ")
    assert title and thread, run.output
    assert table.strip().endswith(marked_line(SCENARIO, "test_cannot_be_sure"))
    assert "keeps the verdict open" in thread.partition("\n")[0]


def test_a_longer_timeout_is_advised_only_to_a_gang_that_was_working(run):
    idle, busy = run["test_cannot_be_sure"], run["test_only_slow"]
    assert idle.first_line.startswith("rank 1: OperationTimeout")
    assert "Thread 'helper' of rank 1" in idle.text
    assert "raise" not in idle.text.partition("What to try:")[2]
    assert "raise --case-timeout" in busy.text


def test_no_false_alarm(run):
    legal = {name: case for name, case in run.cases.items() if name.startswith("test_legal")}
    assert len(legal) == 9
    assert {name: case.text for name, case in legal.items() if case.outcome != "passed"} == {}
