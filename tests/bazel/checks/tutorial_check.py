"""Follows docs/tutorial.md as a reader would: its files, its edits and its commands."""

import re
import shlex

from tests.support.doc_examples import code_blocks
from tests.support.runs import run_disttest


def save(block, folder):
    (folder / re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)


def edit(block, folder):
    header, *lines = block.splitlines(keepends=True)
    path = folder / header.removeprefix("--- ").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def run(block, folder):
    """The output must hold what the page shows, in order. A line `...` stands for any text."""
    command, _, shown = block.partition("\n")
    done = run_disttest(*shlex.split(command.removeprefix("$ disttest ")), cwd=folder)
    *reports, totals = shown.split("...\n")
    rest = done.output
    for report in filter(None, reports):
        _, found, rest = rest.partition(report)
        assert found, f"`{command}` did not print\n{report}\nbut\n{done.output}"
    assert f"= {totals.strip()} in " in rest, done.output
    assert done.code == ("failed" in totals)


def test_each_command_prints_what_the_page_shows(tmp_path):
    blocks = [block for block in code_blocks("tutorial.md") if block != ("sh", "pip install .\n")]
    assert [language for language, _ in blocks].count("diff") == 3
    for language, block in blocks:
        {"python": save, "diff": edit, "console": run}[language](block, tmp_path)
