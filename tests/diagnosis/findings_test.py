"""Each example of a finding gets its report, and passes once it is fixed."""

import pytest

from disttest._checks import all_checks
from tests.support import finding_examples
from tests.support.runs import run_disttest

EXAMPLES = {each.name: each for each in finding_examples.read_all()}


@pytest.fixture(scope="module")
def run():
    paths = [each.path for each in EXAMPLES.values()]
    return run_disttest(*paths, "-Werror::disttest.CollectiveWarning")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(run, name):
    example = EXAMPLES[name]
    bug, fixed = example.cases(run.cases)
    line = example.source[: example.source.index("# BUG")].count("\n") + 1
    assert bug.first_line.startswith(example.start) and example.words in bug.first_line, bug.text
    assert f"{name}.py:{line}" in bug.first_line
    assert fixed.outcome == "passed", fixed.text


def test_every_check_has_an_example():
    assert all_checks().keys() - EXAMPLES.keys() == set()


@pytest.mark.parametrize(
    ("name", "entry", "hint"),
    [
        ("missing_rank", "deadlock", ""),
        ("rank_raises", "exceptions", ""),
        ("rank_crashes", "processfailure", ""),
        ("not_checked", "notchecked", ""),
        ("buffer_race", "bufferrace", "; if this is intended, use --allow BufferRace"),
    ],
)
def test_a_report_names_its_entry_in_the_manual(run, name, entry, hint):
    bug, _ = EXAMPLES[name].cases(run.cases)
    line = f"Manual: docs/findings.md#{entry} in disttest's repository{hint}"
    assert line in bug.text.splitlines()
