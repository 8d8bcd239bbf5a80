"""Follows docs/tutorial.md as a reader would: its file, its edits and its commands."""

import re

from tests.support.doc_examples import assert_shown, code_blocks, run_as_shown, split_console


def save(block, folder):
    (folder / re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)


def edit(block, folder):
    header, *lines = block.splitlines(keepends=True)
    path = folder / header.removeprefix("--- ").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] in signs) for signs in ("- ", "+ "))
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def run(block, folder):
    arguments, shown = split_console(block)
    done = run_as_shown(arguments, folder, folder / "reports")
    assert_shown(shown, done.output)
    assert done.code == ("1 passed" not in shown), done.output


def test_each_command_prints_what_the_page_shows(tmp_path):
    blocks = [block for block in code_blocks("tutorial.md") if block != ("sh", "pip install .\n")]
    assert [language for language, _ in blocks].count("console") == 4
    for language, block in blocks:
        {"python": save, "diff": edit, "console": run}[language](block, tmp_path)
