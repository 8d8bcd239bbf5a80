"""However a rank of a dry run ends, the verdict is true, short, and nothing is left behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.dry_run.expectations import SCENARIOS, assert_all_pass, assert_blames, assert_not_judged
from tests.support.leftovers import assert_nothing_is_left, living
from tests.support.runs import (
    marked_line,
    read_junit,
    run_disttest,
    run_module,
    user_environment,
)

ENDINGS = SCENARIOS / "endings.py"
OWN_RANK = """
import os
RANK = os.environ.get("RANK")
def pytest_configure(config):
    config.rank_at_start = os.environ.get("RANK")
"""
SAME_RANK = """
def test_rank(world, pytestconfig):
    assert pytestconfig.rank_at_start == str(world.rank)
"""
WITH_FIXTURE = """
import pytest
@pytest.fixture
def model():
    return "hello"
def test_legal_printing(world, model):
    print(model)
"""


@pytest.fixture(scope="module")
def run():
    return run_disttest(ENDINGS, "--backend=dry_run", env={"PYTHONHASHSEED": ""})


def test_legal_tests_pass(run):
    assert_all_pass(run)


@pytest.mark.parametrize(
    ("test", "start"),
    [
        ("test_hangs_by_itself", "rank 1: OperationTimeout"),
        ("test_crashes", "rank 1: ProcessFailure"),
        ("test_exit_handler_calls_alone", "rank 0: Deadlock: finished, with rank 1"),
        ("test_local_rank_taken_for_rank", "ranks 2-3 on node 1: InvalidArgument"),
        ("test_order_of_a_set", "rank 1: TensorShapeMismatch"),
    ],
)
def test_guilty_rank_and_line_are_named(run, test, start):
    assert_blames(run[test], start, marked_line(ENDINGS, test))


def test_run_stops_early_when_its_verdict_is_certain(run):
    assert "each rank is alone" in run["test_hangs_by_itself"].text
    assert "-4095 never ran" in run["test_all_raise"].text
    assert_blames(run["test_all_raise"], "ranks 0-", "KeyError")


def test_rank_whose_calls_are_lost_does_not_pass(run):
    assert_blames(run["test_exit_handler_hides_the_calls"], "rank 0: ProcessFailure")


def test_rank_that_lacks_the_test_is_named(run):
    assert run["test_unknown_to_rank_1"].first_line.startswith("rank 1: ")


def test_killed_lane_is_a_fault_of_the_machine():
    run = run_disttest(ENDINGS, "--backend=dry_run", "-kkills_its_lane", env={"KILL_LANE": 1})
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "forks the ranks of the dry run was killed" in run.output


def test_pytests_outcomes_are_kept(run):
    assert run["test_teardown_fails"].outcome == "error"
    assert "rank 1: AssertionError" in run["test_teardown_fails"].text
    assert run["test_all_skip"].message == "not today"
    assert run["test_expected_exception"].outcome == "xfailed"
    assert "XPASS(strict)" in run["test_unexpected_pass"].first_line
    assert "this was phase 1, on 3 ranks" in run["test_second_phase_deadlocks"].text


def test_warnings_are_given(run):
    for words in ("in several shapes", "never waited", "did not call this new_group"):
        assert words in run.output


def test_assertion_of_a_test_case_needs_values(run):
    assert_not_judged(run, ENDINGS, "test_needs_value", "needs a received value")


def test_ranks_keep_their_own_state_and_equal_ones_are_folded(tmp_path):
    large = SCENARIOS / "large.py"
    run = run_disttest(large, "--backend=dry_run", "--world-size=64", cwd=tmp_path)
    assert_all_pass(run)
    case = run["test_one_rank_in_a_mesh"]
    assert_blames(case, "rank 37: Deadlock")
    assert len(case.text.split("\n\n")[1].splitlines()) <= 5
    logs = {path.name for path in tmp_path.glob("disttest-report/*/*/*")}
    assert logs == {"rank-37.log", "rank-0-and-62-more.log"}
    page = next(tmp_path.glob("disttest-report/*/report.html")).read_text(encoding="utf-8")
    assert "<tr><th>rank 37</th>" in page
    assert page.count("<tr>") <= 6
    assert page.count("&lt;b&gt;the same everywhere") == 1


@pytest.mark.parametrize("is_installed", [False, True], ids=["conftest", "plugin"])
def test_code_that_reads_the_rank_at_start_up_gets_its_own(tmp_path, is_installed):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "own_rank.py" if is_installed else tmp_path / "conftest.py").write_text(OWN_RANK)
    (tmp_path / "rank_test.py").write_text(SAME_RANK)
    options = ["-pown_rank"] * is_installed + ["--disttest-backend=dry_run", "rank_test.py"]
    variables = {"PYTHONPATH": folder, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    run = run_module("pytest", "-pdisttest._plugin", *options, cwd=tmp_path, env=variables)
    assert run.outcomes == {"test_rank[dry_run-w2]": "passed"}, run.output


@pytest.mark.parametrize(
    ("option", "words"), [("-s", "hello"), ("--setup-show", "SETUP    F model")]
)
def test_output_that_was_asked_for_is_shown_for_each_rank(tmp_path, option, words):
    (tmp_path / "model_test.py").write_text(WITH_FIXTURE)
    run = run_disttest("model_test.py", "--backend=dry_run", option, cwd=tmp_path)
    assert_all_pass(run)
    lines = [line for line in run.output.splitlines() if words in line]
    for rank in (0, 1):
        assert any(f"[rank {rank}]" in line for line in lines), run.output


def test_ctrl_c_names_the_rank_and_leaves_nothing(tmp_path):
    os.mkfifo(tmp_path / "ready")
    (tmp_path / "scratch").mkdir()
    options = ("--backend=dry_run", "-klingers", "--junitxml=test.xml", "-pno:cacheprovider")
    launcher = subprocess.Popen(
        [sys.executable, "-m", "disttest", ENDINGS, *options],
        cwd=tmp_path,
        env=user_environment(READY=tmp_path / "ready", TEST_TMPDIR=tmp_path / "scratch"),
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    family = []
    try:
        (tmp_path / "ready").read_text()
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait() == pytest.ExitCode.INTERRUPTED
        assert_nothing_is_left(family, tmp_path)
    finally:
        for process in living(family):
            process.kill()
        launcher.kill()
        launcher.wait()
    (case,) = read_junit(tmp_path / "test.xml").values()
    assert "Interrupted" in case.first_line
    assert marked_line(ENDINGS, "test_lingers") in case.text
