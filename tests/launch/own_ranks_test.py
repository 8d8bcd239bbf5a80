"""Ranks that a single_process test starts get the same reports as disttest's own."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIOS = Path(__file__).with_name("scenarios")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run = run_disttest(SCENARIOS / "own_ranks.py", cwd=folder)
    run.folder = folder
    return run


def line(body):
    return marked_line(SCENARIOS / "workers.py", body)


@pytest.mark.parametrize(
    ("test", "start", "body"),
    [
        ("test_fork[mismatch]", "rank 0: Deadlock", "mismatch"),
        ("test_fork[all_receive]", "ranks 0-1: Deadlock", "all_receive"),
        ("test_fork[race]", "ranks 0-1: BufferRace", "race"),
        ("test_fork[raises]", "rank 1: ValueError", "raises"),
        ("test_fork[leaves_early]", "rank 1: CommunicationError", "leaves_early"),
        ("test_fork[crashes]", "rank 1: ProcessFailure", "crashes"),
        ("test_fork[never_sent]", "rank 0: UnfinishedWork", "never_sent"),
        ("test_spawn", "rank 0: Deadlock", "mismatch"),
        ("test_elastic_worker_returns_early", "rank 1: Deadlock", "leaves_early"),
        ("test_peer_leaves_before_new_group", "rank 1: Deadlock", "makes_group_alone"),
        ("test_deadlock_beside_a_copy_of_torchs_listener", "ranks 0-1: Deadlock", "all_receive"),
        ("test_exit_codes_are_ignored", "ranks 0-1: BufferRace", "race"),
        ("test_ignored[leaves_early]", "rank 1: CommunicationError", "leaves_early"),
        ("test_ignored[caught_exit]", "rank 0: UnfinishedWork", "never_sent"),
        ("test_ignored[joins_again_alone]", "rank 0: Deadlock", "joins_again_alone"),
        ("test_ignored[goes_round_ddp]", "ranks 0-1: ReplicaMismatch", "goes_round_ddp"),
        ("test_ignored[no_barrier]", "rank", "no_barrier"),
        ("test_worker_that_is_killed[ray.kill]", "ranks 0-1: ReplicaMismatch", "goes_round_ddp"),
        ("test_second_job", "ranks 0-1: BufferRace", "race"),
        ("test_own_process_is_rank_0", "rank 0: Deadlock", "mismatch"),
        ("test_timeout", "rank 1: OperationTimeout", "sleeps"),
        ("test_after_rejoining", "ranks 0-2: BufferRace", "race"),
        ("test_pool_task[leaves_early]", "rank 1: Deadlock", "leaves_early"),
        ("test_pool_task[raises]", "rank 1: ValueError", "raises"),
        ("test_pool", "ranks 0-1: BufferRace", "race"),
    ],
)
def test_the_first_line_has_the_rank_the_kind_and_the_line(run, test, start, body):
    assert run[test].first_line.startswith(start), run[test].text
    assert line(body) in run[test].first_line


def test_legal_programs_pass(run):
    assert run.not_passed("test_legal") == {}
    assert "allowed findings: 1 BufferRace" in run.output


def test_an_xfail_covers_a_finding(run):
    assert run["test_xfail"].outcome == "xfailed"


@pytest.mark.parametrize("test", ["test_unseen_member", "test_unseen_member_of_lasting_job"])
def test_a_member_that_was_never_seen_is_not_a_pass(run, test):
    assert "NotChecked" in run[test].first_line and "never saw rank 1" in run[test].first_line


def test_a_worker_that_is_killed_before_it_has_reported_is_not_a_pass(run):
    assert "NotChecked" in run["test_worker_that_is_killed[unseen]"].first_line


def test_a_rank_that_never_starts_is_named_at_the_timeout(run):
    first_line = run["test_rank_never_starts"].first_line
    assert first_line.startswith("rank 1: OperationTimeout: never came to init_process_group")


def test_a_timeout_shows_each_stack(run):
    text = run["test_timeout"].text
    assert "Stack of rank 1:" in text and "Stack of rank 0:" in text
    assert "threading.Event().wait()" in text


def test_the_launchers_error_is_a_consequence(run):
    consequences = run["test_fork[raises]"].text.partition("Consequences:")[2]
    assert "- ProcessRaisedException" in consequences


def test_a_failure_of_the_test_itself_stays_first(run):
    assert run["test_own_assertion"].first_line.startswith("AssertionError")


def test_the_report_says_which_job_failed(run):
    assert " of 2: " in run["test_second_job"].text


def test_a_stuck_test_is_torn_down_and_keeps_its_output(run):
    (log,) = run.folder.glob("disttest-report/*/*-test_fork_mismatch/test.log")
    assert log.read_text().split("\n")[:3] == ["reached the body"] * 2 + ["torn down"]


@pytest.mark.parametrize("body", ["leaves_early", "raises"])
def test_a_stuck_pool_can_be_closed(run, body):
    assert "Consequences" not in run[f"test_pool_task[{body}]"].text


def test_the_page_has_the_ranks_lanes(run):
    (page,) = run.folder.glob("disttest-report/*/report.html")
    assert "never came" in page.read_text()
    assert "a &lt;bad&gt; batch" in page.read_text()
