"""However a gang ends, its ranks tear down, join their threads and run their exit handlers."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "endings.py"
WEAR = ["unwaited", "destroyed", "caught", "uneven"]


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    return tmp_path_factory.mktemp("events")


@pytest.fixture(scope="module")
def run(events):
    return run_disttest(SCENARIO, "--case-timeout=10", env={"EVENTS": events})


@pytest.mark.parametrize(
    "test",
    [
        *(f"test_crash_at_exit[{how}-gloo-w2]" for how in WEAR),
        "test_crash_at_exit_with_its_own_group",
        "test_thread_crashes",
        "test_xfail_and_a_crash_at_exit",
    ],
)
def test_a_crash_at_the_end_is_charged_to_the_test_that_led_to_it(run, test):
    assert run[test].first_line.startswith("rank 1: ProcessFailure"), run.output
    assert run[test].first_line.endswith("killed by SIGABRT during shutdown")


@pytest.mark.parametrize("how", WEAR)
def test_an_error_in_a_wide_fixture_counts_whatever_state_the_gang_is_in(run, how):
    case = run[f"test_error_in_teardown[{how}-gloo-w2]"]
    assert case.first_line.startswith("rank 1: IoError"), run.output
    assert marked_line(SCENARIO, "checkpoint") in case.first_line


@pytest.mark.parametrize(
    ("test", "start"),
    [
        ("test_thread_raises", "rank 1: KeyError"),
        ("test_thread_never_ends", "rank 1: OperationTimeout"),
        ("test_exit_handler_raises", "rank 1: KeyError"),
        ("test_thread_never_makes_the_call", "rank 0: UnfinishedWork"),
    ],
)
def test_threads_and_exit_handlers_are_judged(run, test, start):
    assert run[test].first_line.startswith(start), run.output
    assert marked_line(SCENARIO, test) in run[test].first_line


def test_what_is_legal_passes(run, events):
    legal = {name: case for name, case in run.cases.items() if name.startswith("test_legal")}
    assert len(legal) == 9
    assert {name: case.text for name, case in legal.items() if case.outcome != "passed"} == {}
    assert len(list(events.glob("thread-*"))) == 2


@pytest.mark.parametrize("peer", ["finished", "running"])
def test_after_a_failure_every_rank_that_can_still_run_cleans_up(run, events, peer):
    test = f"test_fails_beside_a_{peer}_rank"
    assert run[test].first_line.startswith("rank 1: AssertionError")
    assert "Abandoned" not in run[test].text
    steps = ("function", "module", "thread", "atexit", "finalizer")
    expected = {f"{test}-{step}-{rank}" for step in steps for rank in range(2)}
    assert {path.name for path in events.glob(f"{test}-*")} == expected


def test_a_gang_that_is_left_when_the_run_is_stopped_is_judged_too(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_runtest_logfinish():\n    SESSION[0].shouldstop = 'enough'\n"
        "SESSION = []\ndef pytest_sessionstart(session):\n    SESSION.append(session)\n"
    )
    (tmp_path / "stopped_test.py").write_text(
        "import atexit, os\n"
        "if os.environ['RANK'] == '1': atexit.register(os.abort)\n"
        "def test_first(world): pass\n"
        "def test_never(): pass\n"
    )
    run = run_disttest(cwd=tmp_path)
    assert "rank 1: ProcessFailure: killed by SIGABRT during shutdown" in run.output
    assert run.outcomes == {"test_first[gloo-w2]": "passed", "shutdown": "error"}
