"""Each broken example gets the diagnosis that it is there to show."""

import pytest

from tests.support.runs import ROOT, run_disttest

EXAMPLES = sorted((ROOT / "examples" / "broken").glob("*.py"))
EXPECTED = {
    "all_receive": "ranks 0-2: Deadlock",
    "different_collectives": "rank 1: Deadlock",
    "different_groups": "rank 1: Deadlock",
    "lone_skip": "rank 1: PartialSkip",
    "missed_fault": "rank 1: MissedFault",
    "missing_rank": "rank 1: Deadlock",
    "rank_crashes": "rank 1: ProcessFailure",
    "rank_raises": "rank 1: KeyError",
    "slow_rank": "rank 1: OperationTimeout",
    "unmatched_send": "rank 1: UnfinishedWork",
    "wrong_reduce_op": "rank 1: InvalidArgument",
    "wrong_size": "rank 1: TensorShapeMismatch",
}


@pytest.fixture(scope="module")
def first_lines():
    run = run_disttest(*EXAMPLES, "--world-size=3")
    return [case.first_line for case in run.cases.values()]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_diagnosis(first_lines, example):
    (line,) = [line for line in first_lines if f"/{example.name}:" in line]
    assert line.startswith(EXPECTED[example.stem])


def test_every_diagnosis_has_its_example():
    assert [path.stem for path in EXAMPLES] == sorted(EXPECTED)
