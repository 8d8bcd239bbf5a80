"""Deadlocks are explained without the timeout, and nothing else is called one."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.runs import Run, marked_line, run_disttest

SCENARIOS = Path(__file__).parent / "scenarios"
DEADLOCKS = SCENARIOS / "deadlocks.py"
STUCK = SCENARIOS / "stuck.py"


@pytest.fixture(scope="module")
def run():
    """Two runs at once, since both mostly wait."""
    parts = ([DEADLOCKS], [SCENARIOS / "slow_but_legal.py", STUCK])
    with ThreadPoolExecutor() as pool:
        one, other = pool.map(lambda files: run_disttest(*files, "--world-size=3"), parts)
    return Run(one.code, one.output + other.output, one.cases | other.cases)


def table(case):
    """The rows below the titles, each as its cells."""
    return [re.split(r"  +", line.strip()) for line in case.text.split("\n\n")[1].splitlines()[1:]]


@pytest.mark.parametrize(
    ("test", "guilty", "operation"),
    [
        ("test_one_rank_finishes", "rank 1", "all_reduce(SUM)"),
        ("test_different_collectives", "rank 1", "barrier"),
        ("test_different_groups", "rank 0", "all_reduce(SUM)"),
        ("test_receive_from_anyone", "rank 0", "recv(from any)"),
        ("test_wrong_tag", "rank 1", "send(to 1, tag 1)"),
        ("test_sender_finishes", "rank 2", "recv(from 2)"),
        ("test_waits_for_a_handle", "rank 1", "all_reduce(SUM)"),
        ("test_waits_for_a_future", "rank 1", "all_reduce(SUM)"),
        ("test_waits_for_all_of_several", "rank 1", "all_reduce(SUM)"),
        ("test_waits_for_what_follows_a_collection", "rank 1", "all_reduce(SUM)"),
        ("test_waits_for_a_callback", "rank 1", "all_reduce(SUM)"),
        ("test_new_group_without_a_member", "rank 1", "new_group"),
        ("test_init_without_a_member", "rank 1", "init_process_group"),
        ("test_ddp_with_uneven_inputs", "rank 1", "all_reduce(SUM)"),
        ("test_functional_collective", "rank 1", "all_reduce(SUM)"),
        ("test_survivors_wait_for_a_frozen_rank", "rank 1", "barrier"),
        ("test_waits_for_a_key", "rank 1", "store.wait('ready')"),
        ("test_waits_for_a_key_in_its_own_store", "rank 1", "store.get('address')"),
    ],
)
def test_the_odd_rank_comes_first_and_the_waiting_line_is_named(run, test, guilty, operation):
    case = run[test]
    assert case.first_line.startswith(f"{guilty}: Deadlock"), case.text
    rows = table(case)
    assert rows[0][0] == guilty
    line = marked_line(DEADLOCKS, test, "others")
    assert any(operation in row and row[-1].endswith(line) for row in rows), case.text


@pytest.mark.parametrize(
    ("test", "guilty"),
    [
        ("test_one_rank_goes_on", "rank 2"),
        ("test_different_collectives", "rank 1"),
        ("test_different_groups", "rank 0"),
        ("test_all_receive", "ranks 0-2"),
        ("test_barrier_in_finally", "rank 1"),
        ("test_drops_a_handle", "rank 1"),
        ("test_extra_barrier_meets_the_next", "rank 1"),
        ("test_skipped_call_shows_only_later", "rank 1"),
        ("test_own_lines_before_a_deadlock", "rank 2"),
    ],
)
def test_the_first_line_has_the_line_of_the_guilty_rank(run, test, guilty):
    line = re.escape(marked_line(DEADLOCKS, test))
    assert re.match(rf"{guilty}: Deadlock at \S*{line}:", run[test].first_line), run[test].text


def test_a_row_has_the_operation_the_group_and_the_shapes(run):
    finished, waiting = table(run["test_one_rank_finishes"])
    assert finished == ["rank 1", "finished"]
    assert waiting[:5] == ["ranks 0, 2", "waiting", "all_reduce(SUM)", "default", "float32 [2, 3]"]
    assert table(run["test_different_groups"])[0][3] == "#1 [0-2]"


def test_an_exception_stuck_behind_a_finally_block_is_shown(run):
    assert "KeyError: 'the real cause'" in run["test_barrier_in_finally"].first_line


def test_a_dropped_handle_is_named_as_the_cause(run):
    line = run["test_drops_a_handle"].first_line
    assert "dropped the handle of this isend" in line
    assert line.endswith(marked_line(DEADLOCKS, "test_drops_a_handle", "others"))


def test_a_monitored_barrier_blames_the_rank_that_was_late(run):
    test = "test_late_for_a_monitored_barrier"
    assert run[test].first_line.startswith("rank 2: OperationTimeout")
    assert marked_line(DEADLOCKS, test) in run[test].first_line


def test_ranks_that_came_the_same_way_share_a_call_chain(run):
    test = "test_comes_through_a_helper"
    chain = run[test].text.partition("Call chain of ranks 0, 2:\n")[2].partition("\n\n")[0]
    outer, inner = chain.splitlines()
    assert outer.endswith(f"{marked_line(DEADLOCKS, test, 'others')} in {test}")
    assert inner.endswith(" in synchronise")


def test_no_false_alarm(run):
    names = re.findall(r"def (test_\w+)", (SCENARIOS / "slow_but_legal.py").read_text())
    assert len(names) == 16
    failed = [name for name in names if run[name].outcome != "passed"]
    assert not failed, "\n\n".join(run[name].text for name in failed)


@pytest.mark.parametrize(
    ("test", "state"),
    [("test_holds_the_gil", "holding the GIL"), ("test_is_stopped", "stopped by a signal")],
)
def test_a_timeout_shows_the_stack_of_a_rank_that_cannot_answer(run, test, state):
    case = run[test]
    assert case.first_line.startswith("rank 1: OperationTimeout")
    assert state in case.first_line
    assert marked_line(STUCK, test) in case.first_line
    guilty, _, others = case.text.partition("Stack of rank 1:")[2].partition("Stack of ranks 0, 2:")
    assert f"{marked_line(STUCK, test)} in {test}" in guilty
    assert f"{marked_line(STUCK, test, 'others')} in {test}" in others


def test_a_timeout_says_so_where_there_is_no_stack(run):
    assert "Stack of rank 1:\n  none can be had" in run["test_blocks_signals"].text


def test_a_rank_that_disttest_has_to_kill_is_not_said_to_have_crashed(run):
    case = run["test_cannot_be_cancelled"]
    assert case.first_line.startswith("rank 0: AssertionError")
    assert "SIGKILL" not in case.text


def test_sixteen_ranks_read_like_two():
    run = run_disttest(DEADLOCKS, "--world-size=16", "-k", "one_rank_finishes or all_receive")
    assert [row[0] for row in table(run["test_one_rank_finishes"])] == ["rank 1", "ranks 0, 2-15"]
    assert [row[:3] for row in table(run["test_all_receive"])] == [
        ["ranks 0-15", "waiting", "recv(from rank+1)"]
    ]
