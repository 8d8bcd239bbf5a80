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
        ("test_count_that_aborts_beside_a_handler", "TensorShapeMismatch", "count 4 here, but 800"),
        ("test_count_that_succeeds", "TensorShapeMismatch", "element count 8 here, but 4"),
        ("test_dtype", "InvalidArgument", "dtype int32 here, but float32"),
        ("test_root", "InvalidArgument", "root 1 here, but 0"),
        ("test_reduce_op", "InvalidArgument", "reduce op MAX here, but SUM"),
        ("test_operation_issued_by_ddp", "InvalidArgument", "reduce op MIN here, but SUM"),
        ("test_any_source", "InvalidArgument", "dtype int32 here, but float32"),
        ("test_named_beside_any_source", "TensorShapeMismatch", "element count 2 here, but 8"),
        ("test_direct_call_of_another_kind", "", "operation broadcast here, but all_reduce"),
        ("test_new_group_with_another_list", "InvalidArgument", "[1, 2] here, but [0, 1] on"),
        ("test_new_group_skipped_by_a_non_member", "InvalidArgument", "[0, 1, 2] here, but [0, 2]"),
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
        ("test_leaves_its_own_group", "rank 1: CommunicationError: finished and left its group"),
        ("test_leaves_during_a_call", "ranks 1-2: CommunicationError: finished and left"),
        ("test_peer_outside_the_world", "rank 1: RankOutOfBounds"),
        ("test_destroyed_group", "ranks 0-2: ProcessGroupNotFound"),
    ],
)
def test_what_torch_lets_through_fails_the_test_that_did_it(run, test, start):
    assert run[test].first_line.startswith(start), run[test].text
    assert marked_line(SCENARIO, test) in run[test].first_line
    assert run["test_successor_of_the_send"].outcome == "passed"


def test_what_is_legal_passes(run):
    assert run.not_passed("test_legal") == {}


def test_doubtful_calls_get_one_warning_each(run):
    assert run.output.count("CollectiveWarning") == 3, run.output
    assert "all_reduce pairs up calls from different lines" in run.output
    assert "one element count in several shapes: rank 1 float32 [3, 2]" in run.output
    assert "the test never waited for this all_reduce" in run.output


def test_without_the_observer_tests_still_run_and_fail(tmp_path):
    (tmp_path / "blind_test.py").write_text(
        """
import torch, torch.distributed as dist
def test_passes(): dist.all_reduce(torch.ones(1))
def test_aborts(world): dist.all_reduce(torch.ones(800 if world.rank else 4))
"""
    )
    run = run_disttest("--no-diagnosis", cwd=tmp_path)
    assert run["test_passes"].outcome == "passed"
    assert run["test_aborts"].first_line.startswith("rank 0: TensorShapeMismatch")
    assert "was sent more bytes than its tensor holds" in run["test_aborts"].first_line


def test_wrong_splits_name_the_pair_and_both_lists(run):
    case = run["test_splits"]
    assert case.first_line.startswith("rank 1: TensorShapeMismatch")
    assert "rank 2 sends 2 x 4 = 8 elements to rank 1, which expects 3 x 4 = 12" in case.first_line
    assert "of rank 2 are [2, 2, 2], and the output splits of rank 1 [2, 2, 3]" in case.first_line
    assert "in splits [2, 2, 2], out [2, 2, 3]" in case.text
    assert "sends 1 elements to rank 1, which expects 2" in run["test_lists_of_sizes"].first_line


def test_ranks_in_different_calls_are_not_told_to_pad(run):
    apart, together = run["test_count_that_aborts"], run["test_count_on_one_line"]
    assert "the ranks took different paths" in apart.first_line
    assert "pad" not in apart.text.partition("What to try:")[2]
    assert "different paths" not in together.text
    assert "pad" in together.text.partition("What to try:")[2]


DOUBTFUL = """
import pytest, torch, torch.distributed as dist

def forget():
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()

def test_plain(): forget()

@pytest.mark.filterwarnings("ignore::disttest.CollectiveWarning")
def test_ignored(): forget()

@pytest.mark.filterwarnings("error:the test never waited")
def test_promoted(): forget()

@pytest.mark.xfail(strict=True)
@pytest.mark.filterwarnings("error::disttest.errors.CollectiveWarning")
def test_expected(): forget()

def test_polled():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        pass
"""


@pytest.mark.parametrize(("options", "plain"), [([], "passed"), (["-W", "error"], "failed")])
def test_warning_filters_govern_doubts(tmp_path, options, plain):
    (tmp_path / "doubt_test.py").write_text(DOUBTFUL)
    run = run_disttest(*options, cwd=tmp_path)
    assert list(run.outcomes.values()) == [plain, "passed", "failed", "xfailed", "passed"], (
        run.output
    )
    assert run["test_promoted"].first_line.startswith(
        "ranks 0-1: CollectiveWarning at doubt_test.py:5"
    )
    assert run.output.count("py:5: CollectiveWarning: ") == (plain == "passed")
