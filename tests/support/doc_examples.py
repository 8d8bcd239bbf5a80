"""Turns the Python examples of a page of the manual into files."""

import re

from tests.support.runs import ROOT


def write_examples(page, folder):
    """Each example starts with a comment that names its file. Returns those names."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    names = []
    for example in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        name = re.match(r"# (\w+\.py)\n", example)
        assert name, f"this example names no file, so it would not be run:\n{example}"
        (folder / name[1]).write_text(example, "utf-8")
        names.append(name[1])
    return names


def code_blocks(page):
    """The language and the text of each fenced block, in order."""
    return re.findall(
        r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.S | re.M
    )
