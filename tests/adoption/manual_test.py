"""The manual's examples work, and its links and options are real."""

import re

import pytest

from disttest._config.options import MARKER_ARGUMENTS, OPTIONS
from tests.support.doc_examples import write_examples
from tests.support.runs import ROOT, run_disttest

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def test_the_examples_pass(tmp_path):
    names = [
        *write_examples("writing-tests.md", tmp_path),
        *write_examples("silent-bugs.md", tmp_path),
        *write_examples("../README.md", tmp_path),
    ]
    run = run_disttest(*names, cwd=tmp_path)
    assert list(run.outcomes.values()) == ["passed"] * 6, run.output


@pytest.mark.parametrize("page", ["README.md", "docs/failures.md"])
def test_the_reports_shown_are_those_that_the_command_prints(page, tmp_path):
    shown = re.findall(
        r"^\$ disttest (.*?)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M
    )
    assert shown
    for command, report in shown:
        options = (f"--report-dir={tmp_path}", "-pno:cacheprovider")
        assert report in run_disttest(*command.split(), *options, cwd=ROOT).output


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_option_and_marker_argument_is_described():
    command, writing = (
        (DOCS / f"{page}.md").read_text("utf-8") for page in ("command", "writing-tests")
    )
    assert [option.name for option in OPTIONS if f"`--{option.name}" not in command] == []
    assert [name for name in MARKER_ARGUMENTS if f"`{name}" not in writing] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([\w-]+))?\)", page.read_text("utf-8")):
        titles = re.findall(
            r"^#+ (.*)", (page.parent / name if name else page).read_text("utf-8"), re.M
        )
        anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
        assert not anchor or anchor in anchors
