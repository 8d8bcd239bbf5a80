"""The manual's examples print what it shows, and its links lead somewhere."""

import re

import pytest

from tests.support.doc_examples import (
    ALL_PAGES,
    assert_shown,
    consoles,
    links,
    prose,
    run_as_shown,
    write_examples,
)
from tests.support.runs import ROOT, run_disttest


def test_the_examples_pass(tmp_path):
    """The other pages' examples run with the tests of their features."""
    names = [*write_examples("../README.md", tmp_path), *write_examples("pytest.md", tmp_path)]
    run = run_disttest(*names, cwd=tmp_path)
    assert list(run.outcomes.values()) == ["passed"] * 5, run.output
    [(_, shown)] = consoles("pytest.md")
    assert_shown(shown, run.output)


def test_the_hang_is_reported_as_shown(tmp_path):
    [(arguments, in_readme)], [(same, in_guide)] = consoles("../README.md"), consoles("hangs.md")
    assert arguments == same
    run = run_as_shown(arguments, ROOT, tmp_path)
    assert_shown(in_readme, run.output)
    assert_shown(in_guide, run.output)


def test_the_readme_links_to_every_page():
    readme, *others = ALL_PAGES
    assert {target for target, _ in links(readme)} >= set(others)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if target.suffix == ".md" and not (target.exists() and anchor in {"", *anchors(target)})
    ]
    assert broken == []
