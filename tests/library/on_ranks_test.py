"""The library under the launcher."""

import shutil
from pathlib import Path

import pytest

from disttest import errors
from tests.support.runs import run_disttest

SCENARIOS = Path(__file__).parent / "scenarios"


@pytest.fixture(scope="module")
def tries(tmp_path_factory):
    return tmp_path_factory.mktemp("tries")


@pytest.fixture(scope="module")
def run(tries):
    options = ["--world-size=3", "--seed=77", "--greeting=hello"]
    return run_disttest(*options, SCENARIOS / "on_ranks.py", env={"TRIES": tries})


def tries_by_rank(tries, name):
    return [len((tries / f"{name}.{rank}").read_text()) for rank in range(3)]


def test_each_scenario_ends_as_its_name_says(run):
    def expected(name):
        return {"fails": "failed", "skips": "skipped"}.get(name.split("_")[1], "passed")

    assert len(run.cases) == 32, run.output
    assert run.outcomes == {name: expected(name) for name in run.cases}, run.output


def test_a_failed_comparison_names_its_rank(run):
    assert "rank 2" in run["test_fails_on_one_rank"].first_line


def test_a_failure_names_its_value(run):
    assert "rank 1" in run["test_fails_for_one_value"].first_line
    assert "with size=2" in run["test_fails_for_one_value"].text


def test_the_whole_gang_is_rerun_and_the_report_shows_it(run, tries):
    assert tries_by_rank(tries, "gang") == [3, 3, 3]
    assert tries_by_rank(tries, "retryable") == [2, 2, 2]
    assert "flaky link" in str(run["test_gang_retry"].properties)
    assert "flaky link" in run.output


def test_what_ends_the_retries(run, tries):
    assert "try 2" in run["test_fails_when_tries_run_out"].text
    assert tries_by_rank(tries, "out") == [2, 2, 2]
    assert tries_by_rank(tries, "cause") == tries_by_rank(tries, "skip") == [1, 1, 1]


def test_a_helper_is_retried_in_place_and_the_report_shows_it(run, tries):
    assert tries_by_rank(tries, "helper") == [1, 2, 1]
    assert "not yet" in str(run["test_helper_retries_in_place"].properties)


def test_skips_give_their_reasons(run):
    assert "4 or more ranks" in run["test_skips_method"].message
    assert "99 or more GPUs" in run["test_skips_for_gpus"].message
    assert "bogus backend" in run["test_skips_for_backend"].message


def test_spawn_inside_a_rank_names_the_marker(run):
    assert "@pytest.mark.single_process" in run["test_fails_to_spawn_inside_a_rank"].message


def test_reports_use_the_kinds_but_not_for_a_tests_own_error(run):
    typed, own = run["test_fails_with_a_typed_error"], run["test_fails_with_its_own_error"]
    assert "RankOutOfBounds" in typed.first_line
    assert errors.RankOutOfBounds(7, 3).recovery_suggestions()[0] in typed.text
    assert "KeyError" in own.first_line
    assert "InternalError" not in own.text


def test_accepting_on_ranks(tmp_path):
    file = Path(shutil.copyfile(SCENARIOS / "expectations.py", tmp_path / "recorded_test.py"))
    accepted = run_disttest("--accept", file)
    assert "two different outputs" in accepted["test_ranks_disagree"].text
    assert list(accepted.outcomes.values()).count("passed") == 3, accepted.output
    assert (
        tmp_path / "expect/TestRecorded.test_one_rank_each-rank1.expect"
    ).read_text() == "from 1"
    assert file.with_suffix(".py.bak").read_bytes() == (SCENARIOS / "expectations.py").read_bytes()

    checked = run_disttest(file, "-k", "not disagree")
    assert list(checked.outcomes.values()) == ["passed"] * 3, checked.output
