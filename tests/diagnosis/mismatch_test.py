"""Ranks that disagree on a collective fail the test, whatever torch makes of it."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "mismatches.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(SCENARIO, "--world-size=3")


@pytest.mark.parametrize(
    ("test", "kind", "says"),
    [
        ("test_count_that_aborts", "TensorShapeMismatch", "element count 4 here, but 800"),
        ("test_count_that_succeeds", "TensorShapeMismatch", "element count 8 here, but 4"),
        ("test_dtype", "InvalidArgument", "dtype int32 here, but float32"),
        ("test_root", "InvalidArgument", "root 1 here, but 0"),
        ("test_reduce_op", "InvalidArgument", "reduce op MAX here, but SUM"),
        ("test_operation_issued_by_ddp", "InvalidArgument", "reduce op MIN here, but SUM"),
        ("test_receive_size", "TensorShapeMismatch", "element count 8 here, but 4"),
    ],
)
def test_a_mismatch_names_both_call_sites(run, test, kind, says):
    line = run[test].first_line
    assert line.startswith(f"rank 1: {kind}"), run[test].text
    assert says in line
    assert line.index(marked_line(SCENARIO, test)) < line.index(
        marked_line(SCENARIO, test, "others")
    )


def test_a_wrong_result_is_shown_as_a_consequence(run):
    assert "AssertionError" in run["test_reduce_op"].text.partition("Consequences:")[2]


@pytest.mark.parametrize(
    ("test", "start"),
    [
        ("test_leaves_a_send", "rank 1: UnfinishedWork"),
        ("test_leaves_a_collective", "rank 1: UnfinishedWork"),
        ("test_leaves_a_functional_collective", "rank 1: UnfinishedWork"),
        ("test_peer_outside_the_world", "rank 1: RankOutOfBounds"),
        ("test_destroyed_group", "ranks 0-2: ProcessGroupNotFound"),
    ],
)
def test_what_torch_lets_through_fails_the_test_that_did_it(run, test, start):
    assert run[test].first_line.startswith(start), run[test].text
    assert marked_line(SCENARIO, test) in run[test].first_line
    assert run["test_successor_of_the_send"].outcome == "passed"


def test_what_is_legal_passes(run):
    legal = {name: case for name, case in run.cases.items() if name.startswith("test_legal")}
    assert len(legal) == 12
    assert {name: case.text for name, case in legal.items() if case.outcome != "passed"} == {}


def test_doubtful_calls_get_one_warning_each(run):
    assert run.output.count("CollectiveWarning") == 2, run.output
    assert "one element count in several shapes: rank 1 float32 [3, 2]" in run.output
    assert "the test never waited for this all_reduce" in run.output


@pytest.mark.parametrize(
    ("option", "conftest"),
    [
        ("--no-diagnosis", ""),
        ("-q", "import torch\ndel torch._C._dispatch_keyset_full_after"),
    ],
    ids=["turned off", "private API missing"],
)
def test_without_the_observer_tests_still_run_and_fail(tmp_path, option, conftest):
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "blind_test.py").write_text(
        """
import torch, torch.distributed as dist
def test_passes(): dist.all_reduce(torch.ones(1))
def test_aborts(world): dist.all_reduce(torch.ones(800 if world.rank else 4))
"""
    )
    run = run_disttest(option, cwd=tmp_path)
    assert run["test_passes"].outcome == "passed"
    assert run["test_aborts"].first_line.startswith("rank 0: TensorShapeMismatch")
    assert "was sent more bytes than its tensor holds" in run["test_aborts"].first_line
