"""nccl_sim fails what NCCL refuses or may hang on, and passes what it takes."""

from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

SCENARIOS = Path(__file__).parent / "scenarios"
HAZARDS = SCENARIOS / "hazards.py"
BATCH = "batch_isend_irecv"


@pytest.fixture(scope="module")
def run():
    files = [SCENARIOS / f"{name}.py" for name in ("legal", "refused", "hazards")]
    return run_disttest(*files, "--backend=nccl_sim", "--case-timeout=100")


def test_legal_programs_pass_and_refusals_are_errors_that_a_test_can_expect(run):
    hazards = [
        name for name in run.cases if f"def {name.partition('[')[0]}(" in HAZARDS.read_text()
    ]
    others = {name: case for name, case in run.cases.items() if name not in hazards}
    assert len(others) == 43, run.output
    assert {name: case.text for name, case in others.items() if case.outcome != "passed"} == {}


@pytest.mark.parametrize(
    ("test", "start", "rule", "remedy"),
    [
        ("unbatched_exchange", "ranks 0-1: Deadlock", "an unbatched send or receive", BATCH),
        ("early_in_a_long_test", "ranks 0-1: Deadlock", "an unbatched send or receive", BATCH),
        ("unbatched_ring", "ranks 0-2: Deadlock", "the first call on a group", BATCH),
        ("batches_in_opposite_orders", "ranks 0-1: Deadlock", "a batch holds up", "alike on both"),
        ("half_batched", "rank 0: Deadlock", "batched and unbatched", "on both ranks, or on"),
        ("groups_in_opposite_orders", "ranks 0-1: Deadlock", "all ranks must use", "same order"),
        ("tags_out_of_order", "rank 1: InvalidArgument", "messages between", "in the order"),
    ],
)
def test_a_hazard_names_both_lines_the_rule_and_the_remedy(run, test, start, rule, remedy):
    case = run[f"test_{test}"]
    here, there = (marked_line(HAZARDS, f"test_{test}", mark) for mark in ("here", "there"))
    assert case.first_line.startswith(start), case.text
    assert there in case.first_line.partition(here)[2]
    assert f"NCCL's rule: {rule}" in case.text
    assert remedy in case.text


@pytest.mark.parametrize(
    ("test", "start", "words"),
    [
        ("first_batch_without_a_member", "rank 2: Deadlock", "every member must take part"),
        ("transposed_on_one_side", "rank 0: InvalidArgument", "move the wrong elements"),
        ("buffer_used_in_flight", "ranks 0-1: BufferRace", "still in flight"),
        ("blocking_sends", "ranks 0-1: Deadlock", BATCH),
    ],
)
def test_other_findings_hold_under_nccls_rules(run, test, start, words):
    case = run[f"test_{test}"]
    assert case.first_line.startswith(start), case.text
    assert marked_line(HAZARDS, f"test_{test}") in case.first_line
    assert words in case.text
    assert "use isend or irecv" not in case.text


def test_a_result_that_cannot_be_written_fails_the_test_that_asked_for_it():
    run = run_disttest(SCENARIOS / "unwritable.py", "--backend=nccl_sim")
    told = ["could not write a collective's result" in case.text for case in run.cases.values()]
    assert (run.code, told) == (1, [True] * 4), run.output
