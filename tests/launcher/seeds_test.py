"""Ranks differ in their seeds and their string hashes, as in a real job, yet a rerun repeats."""

from pathlib import Path

import pytest

from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "seeds.py"
HINT = "drew random numbers without seeding"


def launch(*options):
    return run_disttest(SCENARIO, *options, env={"PYTHONHASHSEED": ""})


@pytest.fixture(scope="module")
def run():
    return launch()


@pytest.fixture(scope="module")
def shared():
    return run_disttest(SCENARIO, "--no-seed-per-rank", "-k", "plain or without_draws")


def test_ranks_differ_with_no_option(run):
    seen = run["test_plain"].properties
    assert (seen["distinct_hashes"], seen["distinct_draws"], seen["variable"]) == (
        "2",
        "{2}",
        "None",
    )


def test_they_are_alike_where_the_user_says_so(run, shared):
    seen = shared["test_plain"].properties
    assert (seen["distinct_hashes"], seen["distinct_draws"], seen["variable"]) == ("1", "{1}", "1")
    assert run["test_marked"].properties["distinct_draws"] == "{1}"
    assert "Rerun: disttest --no-seed-per-rank " in shared["test_other_without_draws"].text


def test_rank_0_keeps_the_seed(run, shared):
    assert run["test_plain"].properties["rank_0"] == shared["test_plain"].properties["rank_0"]


def test_a_test_case_seeds_as_torchs_does(run):
    assert run["test_seeds_all_ranks_alike"].outcome == "passed"
    assert run["test_unless_told_otherwise"].outcome == "passed"


def test_all_follows_from_the_seed_wherever_it_is_given(run):
    def values(*options):
        return launch("-k", "plain", *options)["test_plain"].properties["values"]

    by_default = run["test_plain"].properties["values"]
    assert values() == by_default
    assert values("--seed", "7") == values("-o", "addopts=--seed=7") != by_default


def test_a_failure_says_so_if_and_only_if_the_ranks_drew_without_seeding(run):
    failed = {
        name: HINT in case.text for name, case in run.cases.items() if case.outcome == "failed"
    }
    assert failed == {name: "unseeded" in name for name in failed}
    assert len(failed) == 8


def test_ranks_differ_at_import_too_and_whatever_is_set_then(tmp_path):
    (tmp_path / "weights_test.py").write_text(
        "import os, torch, disttest\n"
        "os.environ['PYTHONHASHSEED'] = '0'  # Too late to matter.\n"
        "def test_hash(): disttest.assert_equal_in_group(torch.tensor(hash('a')))\n"
        "WEIGHTS = torch.rand(4)\n"
        "def test_same(): disttest.assert_equal_in_group(WEIGHTS)\n"
    )
    run = run_disttest(cwd=tmp_path, env={"PYTHONHASHSEED": ""})
    assert HINT in run["test_same"].text
    assert "AssertionError" in run["test_hash"].first_line
