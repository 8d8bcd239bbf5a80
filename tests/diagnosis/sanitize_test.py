"""What --sanitize finds, and what it must leave alone."""

import argparse
import runpy
from pathlib import Path

import pytest

from disttest._config.options import Options
from tests.support.runs import ROOT, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "sanitized.py"
SKEWED = SCENARIO.with_name("skewed.py")


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--sanitize", "--world-size=3")


def test_a_wait_for_a_key_is_still_a_deadlock(run):
    assert run["test_bug_key_is_never_set"].first_line.startswith("rank 1: Deadlock")
    assert "Rerun: disttest --world-size=3 --sanitize" in run["test_bug_key_is_never_set"].text


def test_legal_training_passes(run):
    assert run.not_passed("test_legal") == {}
    assert "CollectiveWarning" not in run.output


def test_generated_bugs_fail_and_their_twins_pass(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    programs = runpy.run_path(str(ROOT / "benchmarks" / "silent_programs.py"))
    source, due = programs["write"](len(programs["KINDS"]), seed=2)
    (tmp_path / "generated_test.py").write_text(source, "utf-8")
    run = run_disttest(
        tmp_path / "generated_test.py",
        "-Werror::disttest.CollectiveWarning",
        env={"DISTTEST_SANITIZE": 1, "PYTHONHASHSEED": ""},
    )
    for name, finding in due.items():
        assert run[name].outcome == ("failed" if finding else "passed"), run[name].text
        assert finding in run[name].first_line


@pytest.mark.parametrize(("seed", "rank"), [(1234, 0), (1235, 1)])
def test_the_seed_picks_the_rank_that_is_held_back_for_half_a_second_at_most(seed, rank):
    run = run_disttest(SKEWED, "--sanitize", f"--seed={seed}")
    assert run.code == 0, run.output
    assert run["test_pauses"].properties["held_back"] == f"[{rank}]"


@pytest.mark.parametrize(
    ("options", "value", "words"),
    [
        (["--sanitize", "--no-diagnosis"], "", "--sanitize needs to watch the collectives"),
        (["--no-diagnosis"], "Yes", "DISTTEST_SANITIZE needs to watch the collectives"),
        ([], "ture", "DISTTEST_SANITIZE"),
    ],
)
def test_the_option_and_the_variable_meet_the_same_refusals(options, value, words):
    run = run_disttest(SKEWED, *options, env={"DISTTEST_SANITIZE": value})
    assert (run.code, words in run.output) == (4, True), run.output


@pytest.mark.parametrize(
    ("value", "is_on"),
    [
        *((value, True) for value in ("1", "true", "True", "YES", "on", " 1 ")),
        *((value, False) for value in ("", "0", "false", "No", "OFF")),
    ],
)
def test_spellings_of_the_variable(monkeypatch, value, is_on):
    monkeypatch.setenv("DISTTEST_SANITIZE", value)
    assert Options.read(argparse.Namespace()).sanitize is is_on
