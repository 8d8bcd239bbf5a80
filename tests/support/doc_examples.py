"""Reads the examples of a page of the manual, and compares the output that it shows."""

import re
import shlex

from tests.support.runs import ROOT, run_disttest

ALL_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# A round-off depends on the CPU, and pytest's percentage on what else is in the launch.
_VARIES = re.compile(r"\d\.\de-\d\d| +\[ *\d+%\]")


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


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.S | re.M)


def links(path):
    """The file and the anchor of each link that stays in the repository."""
    found = re.findall(r"\]\(([^\s:#)]*)#?([\w-]*)\)", prose(path))
    return [(path.parent / name if name else path, anchor) for name, anchor in found]


def split_console(block):
    """The arguments of a console block's `$ disttest ...`, and the output shown below it."""
    command, _, shown = block.partition("\n")
    assert command.startswith("$ disttest "), command
    return shlex.split(command)[2:], shown


def consoles(page):
    return [split_console(block) for language, block in code_blocks(page) if language == "console"]


def run_as_shown(arguments, cwd, scratch):
    """Runs a page's command, and leaves its XML and its logs in `scratch`."""
    at = arguments[0] == "run"  # Nothing may come before that word.
    options = (f"--report-dir={scratch}", "-pno:cacheprovider")
    return run_disttest(
        *arguments[:at],
        *options,
        *arguments[at:],
        cwd=cwd,
        env={"XML_OUTPUT_FILE": scratch / "junit.xml"},
        preload=("torch._dynamo",),
    )


def assert_shown(shown, output):
    """The output must hold what a page shows, in order. A line `...` stands for any text."""
    rest = _VARIES.sub("", output)
    parts = re.split(r"^\.\.\.\n", _VARIES.sub("", shown), flags=re.M)
    assert any(parts), "the page shows no output"
    for part in filter(None, parts):
        _, found, rest = rest.partition(part.strip("\n"))
        assert found, f"the page shows\n{part}\nbut the output is\n{output}"
