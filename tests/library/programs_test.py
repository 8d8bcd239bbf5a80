"""docs/library.md is complete. Its programs, and those that open two more pages, work as shown."""

import re

import pytest

import disttest
from tests.support.doc_examples import code_blocks, write_examples
from tests.support.runs import ROOT, run_disttest

PAGES = ("library.md", "gpus.md", "simulation.md")
# These need options, so tests/conformance and tests/dry_run run them.
RUN_ELSEWHERE = ("conftest.py", "backend_test.py", "mesh_test.py")


def report_on(page):
    """The program whose failure the page shows, and the lines of that report."""
    (block,) = [text for language, text in code_blocks(page) if language == "console"]
    command, *lines = block.splitlines()
    return command.removeprefix("$ disttest "), lines


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in [name for page in PAGES for name in write_examples(page, folder)]:
        if name in RUN_ELSEWHERE:
            (folder / name).unlink()
    run = run_disttest(cwd=folder)
    assert len(run.cases) == len(list(folder.glob("*_test.py"))), run.output
    return run


@pytest.mark.parametrize("page", PAGES)
def test_the_report_shown_is_the_real_one(run, page):
    program, lines = report_on(page)
    (case,) = [each for each in run.cases.values() if f"{each.classname}.py" == program]
    assert case.first_line == lines[0]
    assert [line for line in lines if line not in case.text] == []


def test_the_other_programs_pass(run):
    failing = [report_on(page)[0] for page in PAGES]
    others = [each for each in run.cases.values() if f"{each.classname}.py" not in failing]
    assert {each.outcome for each in others} == {"passed"}, run.output


def test_every_public_name_is_described():
    page = (ROOT / "docs" / "library.md").read_text("utf-8")
    names = {*disttest.__all__, *disttest.errors.__all__}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", page)} == set()
