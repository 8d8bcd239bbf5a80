"""What the tests of dry runs expect of a scenario."""

from pathlib import Path

from tests.support.runs import marked_line

SCENARIOS = Path(__file__).parent / "scenarios"
DRY = ("--backend=dry_run", "--world-size=4")


def assert_all_pass(run, prefix="test_legal"):
    legal = {name: case for name, case in run.cases.items() if name.startswith(prefix)}
    assert legal, run.output
    for name, case in legal.items():
        assert case.outcome == "passed", f"{name}: {case.text or case.message}"


def assert_blames(case, start, place=""):
    assert case.outcome == "failed", case
    assert case.first_line.startswith(start), case.text
    assert place in case.first_line, case.text


def assert_not_judged(run, path, test, words, is_marked=True):
    case = run[test]
    assert case.outcome == "skipped", case
    assert case.message.startswith("dry_run cannot judge this test")
    assert words in case.message
    assert not is_marked or marked_line(path, test) in case.message
