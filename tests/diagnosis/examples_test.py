"""Each broken example gets the diagnosis that it is there to show."""

import pytest

from tests.support.broken_examples import EXPECTED
from tests.support.runs import ROOT, run_disttest

EXAMPLES = sorted((ROOT / "examples" / "broken").glob("*.py"))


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
