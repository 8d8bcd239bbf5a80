"""Each check finds the bug of its example, and passes the same program once that is fixed."""

import re

import pytest

from disttest._checks import all_checks
from tests.support.runs import ROOT, run_disttest

EXAMPLES = ROOT / "examples" / "checks"


@pytest.fixture(scope="module")
def run():
    return run_disttest(*sorted(EXAMPLES.glob("*.py")), "-Werror::disttest.CollectiveWarning")


@pytest.mark.parametrize("check", all_checks())
def test_example(run, check):
    bug, fixed = (each for each in run.cases.values() if each.classname.split(".")[-1] == check)
    source = (EXAMPLES / f"{check}.py").read_text("utf-8")
    kind, words = re.search(r'REPORT = "(\w+): (.*)"', source).groups()
    line = source[: source.index("# BUG")].count("\n") + 1
    assert f": {kind} at " in bug.first_line and words in bug.first_line, bug.text
    assert f"{check}.py:{line}" in bug.first_line
    assert fixed.outcome == "passed", fixed.text
