"""docs/findings.md and docs/options.md agree with the code and the examples, in both directions."""

import ast
import dataclasses
import re

import pytest

from disttest import _checks
from disttest._config import environment
from disttest._config.options import MARKER_ARGUMENTS, OPTIONS, Options
from disttest._controller import plans
from disttest._hosts import job
from disttest._platform.gpu import leases
from disttest._report import artifacts, explanation
from tests.support import finding_examples
from tests.support.runs import ROOT


def sections(page):
    _, *parts = re.split(r"^## (.*)", (ROOT / "docs" / page).read_text("utf-8"), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def tables(text):
    """The rows of each table, less its head. A row is a list of cells."""
    found = re.findall(r"^\|-.*\n((?:\|.*\n)+)", text, re.M)
    return [[row.split("|")[1:-1] for row in table.splitlines()] for table in found]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


SOURCE = "\n".join(path.read_text("utf-8") for path in (ROOT / "disttest").rglob("*.py"))
EXAMPLES = {each.name: each for each in finding_examples.read_all()}
ENTRIES = {kind: text for kind, text in sections("findings.md").items() if " " not in kind}
# These end the whole run or fail a whole file, so no file can hold both the bug and its fix.
WITHOUT_EXAMPLE = ("ConfigurationError", "HostLost", "Interrupted")
REFERENCE = sections("options.md")


def kinds_in_the_source():
    """Those that a check declares, and the first arguments of Finding and its subclasses."""
    bases, classes = re.findall(r"^class (\w+)\(([\w.]+)\)", SOURCE, re.M), {"Finding"}
    while more := {name for name, base in bases if base.split(".")[-1] in classes} - classes:
        classes |= more
    named = re.findall(rf'(?:\b(?:{"|".join(classes)})\(\s*|^KIND = )"(\w+)"', SOURCE, re.M)
    declared = (check.kinds for check in _checks.all_checks().values())
    return {*named, "NotChecked", *_checks._RANK_DID_NOT_PASS}.union(*declared)


def body(example, test):
    """The test's lines, without their indentation or the comment that marks the bug."""
    function = next(n for n in ast.parse(example.source).body if getattr(n, "name", "") == test)
    lines = example.source.splitlines()[function.lineno : function.end_lineno]
    return "".join(f"{line.strip().removesuffix('  # BUG')}\n" for line in lines)


def test_every_kind_has_an_entry():
    kinds = kinds_in_the_source() - set(explanation._LIKE_EXCEPTIONS)
    assert ENTRIES.keys() == kinds | {"Exceptions"}
    index = (ROOT / "docs" / "findings.md").read_text("utf-8").partition("\n## ")[0]
    assert set(re.findall(r"\[(\w+)\]\(#", index)) == ENTRIES.keys()


@pytest.mark.parametrize("kind", [kind for kind in ENTRIES if kind not in WITHOUT_EXAMPLE])
def test_an_entry_shows_the_whole_fix_of_an_example_of_its_kind(kind):
    before, _, after = ENTRIES[kind].partition("```diff\n")
    example = EXAMPLES[re.findall(r"examples/findings/(\w+)\.py", before)[-1]]
    assert kind == (example.kind if example.kind in ENTRIES else "Exceptions")
    diff = after.partition("```")[0].splitlines()
    old, new = ("".join(f"{x[1:].strip()}\n" for x in diff if x[0] != sign) for sign in "+-")
    assert old != new
    assert body(example, "test_bug").replace(old, new, 1) == body(example, "test_fixed")


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_is_linked_from_the_entry_for_its_kind(name):
    assert f"/findings/{name}.py)" in ENTRIES.get(EXAMPLES[name].kind, ENTRIES["Exceptions"])


@pytest.mark.parametrize("kind", ENTRIES)
def test_an_entry_says_whether_its_kind_can_be_allowed(kind):
    is_allowed = not _checks.refusal_to_allow([kind])
    assert (f"`--allow {kind}`" in ENTRIES[kind]) == is_allowed
    assert ("It cannot be allowed." in ENTRIES[kind]) != is_allowed


def test_the_options_with_their_values_and_defaults():
    defaults = {
        field.metadata["option"].name: field.default
        for field in dataclasses.fields(Options)
        if field.metadata
    } | {
        "world-size": plans.DEFAULT_WORLD_SIZE,
        "backend": plans.DEFAULT_BACKEND,
        "report-dir": artifacts.DEFAULT_FOLDER,
    }
    expected = {}
    for option in OPTIONS:
        usage = f"--{option.name} {option.metavar or ''}{',...' * option.repeats}".strip()
        default = defaults.get(option.name)
        expected[usage] = [str(default).removesuffix(".0")] if default else []
    (rows,) = tables(REFERENCE["Options"])
    assert sorted((quoted(row[0])[0], quoted(row[1])) for row in rows) == sorted(expected.items())


def test_the_arguments_of_the_marker():
    (rows,) = tables(REFERENCE["Marker arguments"])
    shown = [quoted(row[0])[0].split("=") for row in rows]
    assert sorted(name for name, _ in shown) == sorted(MARKER_ARGUMENTS)
    for name, value in shown:
        assert MARKER_ARGUMENTS[name].is_valid(ast.literal_eval(value)), name


def test_the_variables_that_disttest_reads():
    read, written = tables(REFERENCE["Variables"])
    shown = {name for row in read + written for name in quoted(row[0])}
    named = set(re.findall(r'"([A-Z][A-Z_]+)"', SOURCE))
    # By these one process of disttest tells another something. Users neither set nor read them.
    internal = {"DISTTEST_CHOSE_HASH_SEED", "DISTTEST_SHARES_GPU", "DISTTEST_TEST_ARGS"}
    assert {name for name in named if name.startswith("DISTTEST_")} - shown == internal
    assert shown - named == {"DISTTEST_TORCH_CPU_INDEX"}  # Only Starlark reads it.
    assert {quoted(row[0])[0]: quoted(row[1])[0] for row in read if row[1].strip()} == {
        job.KEY_FILE_VARIABLE: job._DEFAULT_KEY_FILE,
        job.PATIENCE_VARIABLE: f"{job._DEFAULT_PATIENCE:g}",
        leases.FOLDER_VARIABLE: re.search(r'get\(FOLDER_VARIABLE\) or "(.*?)"', SOURCE)[1],
    }
    assert environment._DEFAULTS.keys() - shown == set()
