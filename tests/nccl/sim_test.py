"""nccl_sim fails what NCCL refuses or may hang on, and passes what it takes."""

from pathlib import Path

import pytest
import torch

from disttest import _backends
from tests.support.runs import marked_line, run_disttest

SCENARIOS = Path(__file__).parent / "scenarios"
HAZARDS = SCENARIOS / "hazards.py"
LAYOUTS = SCENARIOS / "layouts.py"
BATCH = "batch_isend_irecv"
CONNECTING = "the first collective on a group, and the first message in each direction"
IS_NCCL2 = torch.__version__ >= "2.15"


@pytest.fixture(scope="module")
def run():
    files = [SCENARIOS / f"{name}.py" for name in ("legal", "refused", "hazards", "layouts")]
    return run_disttest(*files, "--backend=nccl_sim", "--case-timeout=100")


def hazard(run, test):
    if IS_NCCL2 and test in ("half_batched", "first_batch_without_a_member"):
        pytest.skip("legal.py has the same on an eager group")
    return run[f"test_{test}"]


def test_legal_programs_pass_and_refusals_are_errors_that_a_test_can_expect(run):
    files = (".legal", ".refused")
    others = {name: case for name, case in run.cases.items() if case.classname.endswith(files)}
    assert len(others) == 49, run.output
    assert {name: case.text for name, case in others.items() if case.outcome != "passed"} == {}


@pytest.mark.parametrize(
    ("test", "start", "rule", "remedy"),
    [
        ("unbatched_exchange", "ranks 0-1: Deadlock", "an unbatched send or receive", BATCH),
        ("early_in_a_long_test", "ranks 0-1: Deadlock", "an unbatched send or receive", BATCH),
        ("unbatched_ring", "ranks 0-2: Deadlock", CONNECTING, BATCH),
        ("first_messages_on_two_groups", "ranks 0-1: Deadlock", CONNECTING, "same order"),
        ("first_message_back", "ranks 0-1: Deadlock", CONNECTING, "same order"),
        ("first_message_across_a_new_group", "ranks 0, 2: Deadlock", "split_group needs", BATCH),
        ("ring_on_one_communicator", "ranks 0-2: Deadlock", "from torch 2.15, and with", BATCH),
        ("batches_in_opposite_orders", "ranks 0-1: Deadlock", "a batch holds up", "alike on both"),
        ("half_batched", "rank 0: Deadlock", "batched and unbatched", "on both ranks, or on"),
        ("groups_in_opposite_orders", "ranks 0-1: Deadlock", "all ranks must use", "same order"),
        ("tags_out_of_order", "rank 1: InvalidArgument", "messages between", "in the order"),
    ],
)
def test_a_hazard_names_both_lines_the_rule_and_the_remedy(run, test, start, rule, remedy):
    case = hazard(run, test)
    here, there = (marked_line(HAZARDS, f"test_{test}", mark) for mark in ("here", "there"))
    assert case.first_line.startswith(start), case.text
    assert there in case.first_line.partition(here)[2]
    assert f"NCCL's rule: {rule}" in case.text
    assert remedy in case.text


@pytest.mark.parametrize(
    ("test", "start", "words"),
    [
        ("first_batch_without_a_member", "rank 2: Deadlock", "every member must take part"),
        ("new_group_of_its_members_alone", "rank 2: Deadlock", "on every rank, member or not"),
        ("buffer_used_in_flight", "ranks 0-1: BufferRace", "still in flight"),
        ("blocking_sends", "ranks 0-1: Deadlock", BATCH),
    ],
)
def test_other_findings_hold_under_nccls_rules(run, test, start, words):
    case = hazard(run, test)
    assert case.first_line.startswith(start), case.text
    assert marked_line(HAZARDS, f"test_{test}") in case.first_line
    assert words in case.text
    assert "use isend or irecv" not in case.text


@pytest.mark.parametrize(("call", "ranks"), [("all_reduce", "ranks 0-1"), ("irecv", "rank 0")])
def test_a_future_that_is_done_does_not_end_its_call(run, call, ranks):
    line = run[f"test_future_that_is_only_done[{call}-nccl_sim-w2]"].first_line
    assert line.startswith(f"{ranks}: BufferRace")
    assert marked_line(HAZARDS, "test_future_that_is_only_done") in line


def test_channels_last_fails_only_where_the_two_sides_differ(run):
    scrambled = run.not_passed("test_scrambled[").values()
    assert len(scrambled) == 8
    assert all(": InvalidArgument" in text and "the wrong elements" in text for text in scrambled)
    assert run.not_passed("test_alike") == {}
    has_it = hasattr(torch.distributed, "gather_single")
    assert run["test_gather_single"].outcome == ("passed" if has_it else "skipped")


@pytest.mark.parametrize(
    ("test", "fails", "words"),
    [
        ("test_scrambled_by_nccl2_alone", IS_NCCL2, "the wrong elements"),
        ("test_refused_by_nccl2_alone", IS_NCCL2, "must be contiguous"),
        ("test_unwritten_by_the_old_backend_alone", not IS_NCCL2, "unwritten"),
        ("test_refused_by_the_old_backend_alone", not IS_NCCL2, "allgather_coalesced"),
        ("test_premul_sum_of_bfloat16", torch.__version__ < "2.14", "a wrong factor"),
    ],
)
def test_the_rules_are_those_of_the_installed_torch(run, test, fails, words):
    case = run[test]
    assert case.outcome == ("failed" if fails else "passed"), case.text
    assert not fails or (words in case.first_line and marked_line(LAYOUTS, test) in case.first_line)


@pytest.mark.parametrize(
    ("name", "version", "setting", "is_bound", "expected"),
    [
        ("nccl", (2, 13), "1", False, "lazy pairs"),
        ("nccl", (2, 13), "", True, "eager"),
        ("nccl", (2, 14), "", False, "lazy pairs"),
        ("nccl", (2, 14), "1", False, "nccl2 lazy"),
        ("nccl", (2, 15), "", False, "nccl2 eager"),
        ("nccl", (2, 15), "0", False, "lazy pairs"),
        ("nccl-legacy", (2, 15), "", False, "lazy pairs"),
        ("nccl", (2, 16), "0", False, "nccl2 eager"),
        ("nccl-lazy", (2, 16), "", True, "nccl2 eager pairs"),
    ],
)
def test_which_backend_a_name_stands_for(name, version, setting, is_bound, expected):
    words = expected.split()
    found = _backends.nccl_variant(name, version, setting, is_bound)
    assert found == ("nccl2" in words, "eager" in words, "pairs" in words)


def test_a_result_that_cannot_be_written_fails_the_test_that_asked_for_it():
    run = run_disttest(SCENARIOS / "unwritable.py", "--backend=nccl_sim")
    told = ["could not write a collective's result" in case.text for case in run.cases.values()]
    assert (run.code, told) == (1, [True] * 4), run.output
