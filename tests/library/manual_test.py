"""docs/library.md is complete, and its examples work."""

import re

import disttest
from tests.support.doc_examples import write_examples
from tests.support.runs import ROOT, run_disttest

PAGE = (ROOT / "docs" / "library.md").read_text("utf-8")


def test_the_examples_pass(tmp_path):
    write_examples("library.md", tmp_path)
    run = run_disttest(tmp_path)
    assert run.code == 0, run.output
    assert set(run.outcomes.values()) == {"passed"}
    for name in re.findall(r"def (test_\w+)", PAGE):
        assert any(case.startswith(name) for case in run.cases), name


def test_every_public_name_is_described():
    names = {*disttest.__all__, *disttest.errors.__all__}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", PAGE)} == set()
