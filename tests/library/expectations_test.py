"""Expect files and inline expectations, in one process."""

import importlib.util
import itertools
import os
import re
import string
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def outside_bazel_run(monkeypatch):
    for name in ("EXPECTTEST_ACCEPT", "BUILD_WORKSPACE_DIRECTORY", "TEST_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def accept(monkeypatch):
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "yes")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a test file, and gives its case. A body is first written to the file."""

    def load(body=None, path=tmp_path / "sample.py"):
        if body is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(
                "import disttest\nclass Sample(disttest.TestCase):\n"
                f"    def test_it(self, text=None):\n{textwrap.indent(body, ' ' * 8)}\n",
                "utf-8",
            )
        spec = importlib.util.spec_from_file_location(f"sample{next(_numbers)}", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module.Sample("test_it")

    return load


@pytest.mark.parametrize(
    ("value", "error"), [("0", RuntimeError), ("false", RuntimeError), ("ture", ValueError)]
)
def test_only_a_true_value_of_the_variable_accepts(load, tmp_path, monkeypatch, value, error):
    monkeypatch.setenv("EXPECTTEST_ACCEPT", value)
    with pytest.raises(error, match="EXPECTTEST_ACCEPT"):
        load("pass").assertExpected("new")
    assert not (tmp_path / "expect").exists()


def test_an_expect_file_from_missing_to_accepted_to_changed(load, tmp_path, monkeypatch):
    case = load("pass")
    with pytest.raises(RuntimeError, match=r"(?s)does not exist.*größe.*--accept"):
        case.assertExpected("größe\r\n")
    with monkeypatch.context() as patch:
        patch.setenv("EXPECTTEST_ACCEPT", "1")
        case.assertExpected("old")
        case.assertExpected("größe\r\n")
        case.assertExpected("other", subname="b")
    assert {path.name: path.read_bytes() for path in (tmp_path / "expect").iterdir()} == {
        "Sample.test_it.expect": "größe\r\n".encode(),
        "Sample.test_it-b.expect": b"other",
    }
    case.assertExpected("größe\r\n")
    with pytest.raises(AssertionError, match=r"(?s)-größe\n\+Größe\n.*--accept"):
        case.assertExpected("Größe\n")


def store(tmp_path, content):
    path = tmp_path / "expect/Sample.test_it.expect"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_expect_file_reads_alike_however_it_was_saved(load, tmp_path, encoding, end):
    store(tmp_path, f"größe{end}10%\r20%{end}last{end}".encode(encoding))
    case = load("pass")
    case.assertExpected("größe\n10%\r20%\nlast\n")
    with pytest.raises(AssertionError, match=r"(?s)@@\n größe\n.*\n-last\n\+other\n"):
        case.assertExpected("größe\n10%\r20%\nother\n")


@pytest.mark.parametrize(
    ("stored", "actual", "shown"),
    [
        ("a\n", "a\r\n", "-a\n+a\\r\n"),
        ("a\r\nb\n", "a\nb\n", "-a\\r\n+a\n"),
        ("a\r\nb\r\n", "a\r\nb\n", "-b\\r\n+b\n"),
        ("a\rb\n", "a\nb\n", "-a\\r\n"),
        ("a\n", "\ufeffa\n", "+\\ufeffa\n"),
    ],
)
def test_other_differences_in_line_ends_fail_and_are_shown(load, tmp_path, stored, actual, shown):
    store(tmp_path, stored.encode())
    with pytest.raises(AssertionError, match=re.escape(shown)):
        load("pass").assertExpected(actual)


@pytest.mark.parametrize("text", ["a\n", "a\r\n", "a\r\r\n", "a\r\nb\n", "a\rb", "\ufeffa\r\n"])
def test_accepting_stores_the_exact_text(load, tmp_path, monkeypatch, text):
    path, case = store(tmp_path, "a\r\n".encode("utf-8-sig")), load("pass")
    with monkeypatch.context() as patch:
        patch.setenv("EXPECTTEST_ACCEPT", "1")
        case.assertExpected(text)
    assert path.read_bytes() == text.encode()
    case.assertExpected(text)


def test_an_expect_file_in_another_encoding_is_named(load, tmp_path, monkeypatch):
    path, case = store(tmp_path, "a\n".encode("utf-16")), load("pass")
    with pytest.raises(RuntimeError, match=r"test_it\.expect is not UTF-8.*save it as UTF-8"):
        case.assertExpected("a\n")
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    case.assertExpected("a\n")
    assert path.read_bytes() == b"a\n"


def test_accepting_in_a_source_file_saved_on_windows(load, tmp_path, monkeypatch):
    path = tmp_path / "sample.py"
    load('self.assertExpectedInline(text, """\\\nold\n""")')
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    with monkeypatch.context() as patch:
        patch.setenv("EXPECTTEST_ACCEPT", "1")
        load().test_it("a\nb\n")
    load().test_it("a\nb\n")
    assert path.read_bytes().startswith(b"\xef\xbb\xbfimport disttest\r\n")


def test_bad_arguments(load):
    with pytest.raises(TypeError, match="must be a string, not int"):
        load("pass").assertExpected(3)
    with pytest.raises(ValueError, match="subname"):
        load().assertExpected("text", "../elsewhere")


def test_expected_raises(load, tmp_path, accept):
    case = load("pass")
    case.assertExpectedRaises(ValueError, int, "z", base=3, subname="int")
    assert "with base 3: 'z'" in (tmp_path / "expect/Sample.test_it-int.expect").read_text()
    with pytest.raises(AssertionError, match="ValueError was not raised"):
        case.assertExpectedRaises(ValueError, int, "1")
    with pytest.raises(TypeError):
        case.assertExpectedRaises(ValueError, int, None)


def test_an_inline_mismatch_shows_a_diff_and_edits_nothing(load, tmp_path):
    case = load('self.assertExpectedInline(text, """a\\nb\\n""")')
    case.test_it("a\nb\n")
    with pytest.raises(AssertionError, match=r"(?s) a\n-b\n\+c\n.*--accept"):
        case.test_it("a\nc\n")
    assert [path.name for path in tmp_path.iterdir()] == ["sample.py"]


def test_accepting_rewrites_each_literal_though_the_lines_shift(load, tmp_path, accept):
    case = load(
        r'''def helper(actual, expect):
    self.assertExpectedInline(actual, expect, skip=1)
self.assertExpectedInline("a\nb\n", """""")  # größe
ä = 1; self.assertExpectedInline("""x""", """"""); helper("y", """""")
self.assertExpectedInline(
    "c\\d",
    expect=r"""old""",
)
self.assertExpectedInline("ends in \\", r"""old""")'''
        "\nself.assertExpectedInline(\"it's'\", '''old''')"
    )
    path = tmp_path / "sample.py"
    path.chmod(0o755)
    before = path.read_text("utf-8")
    case.test_it()
    after = path.read_text("utf-8")
    for literal in (
        '"""\\\na\nb\n""")  # größe',
        '("""x""", """x"""); helper("y", """y""")',
        r'expect=r"""c\d""",',
        r', """ends in \\""")',
        r"'''it's\'''')",
    ):
        assert literal in after
    assert (tmp_path / "sample.py.bak").read_text("utf-8") == before
    assert path.stat().st_mode & 0o777 == 0o755


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    text=st.text("\\'\"\n ") | st.text(string.printable.replace("\r", "")),
    literal=st.sampled_from(['"""?"""', "'''?'''", 'r"""?"""', "r'''?'''"]),
)
def test_what_was_accepted_then_passes(load, tmp_path, monkeypatch, text, literal):
    path = tmp_path / f"sample{next(_numbers)}.py"
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    load(f"self.assertExpectedInline(text, {literal})", path).test_it(text)
    monkeypatch.delenv("EXPECTTEST_ACCEPT")
    load(path=path).test_it(text)
    with pytest.raises(AssertionError):
        load(path=path).test_it(text + "!")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('self.assertExpectedInline("größe", """""")', "printable ASCII only"),
        ('self.assertExpectedInline("a\\r", """""")', "printable ASCII only"),
        ('self.assertExpectedInline("a", "b")', "triple-quoted literal"),
        ('self.assertExpectedInline("a", """b""" "c")', "one literal"),
        ('old = """b"""\nself.assertExpectedInline("a", old)', "skip=1"),
    ],
)
def test_what_cannot_be_accepted_fails_and_edits_nothing(load, tmp_path, accept, body, message):
    case = load(body)
    before = (tmp_path / "sample.py").read_bytes()
    with pytest.raises((ValueError, RuntimeError), match=message):
        case.test_it()
    assert (tmp_path / "sample.py").read_bytes() == before


def test_the_backup_is_the_file_as_the_user_last_saved_it(load, tmp_path, accept):
    path, backup = tmp_path / "sample.py", tmp_path / "sample.py.bak"
    load('self.assertExpectedInline(text, """first""")').test_it("a")
    case = load('self.assertExpectedInline(text, """again""")')
    os.utime(path, (1, 1))  # Saved at another time, however coarse the clock.
    saved = path.read_bytes()
    case.test_it("b")
    assert backup.read_bytes() == saved


def test_one_literal_cannot_take_two_outputs(load, accept):
    case = load('self.assertExpectedInline(text, """""")')
    case.test_it("a")
    case.test_it("a")
    with pytest.raises(AssertionError, match="two different outputs"):
        case.test_it("b")


BOTH_KINDS = 'self.assertExpected("file")\nself.assertExpectedInline("inline", """""")'


def test_under_bazel_run_the_source_tree_is_written(load, tmp_path, accept, monkeypatch):
    source, runfile = (tmp_path / top / "pkg/sample.py" for top in ("src", "t.runfiles/main"))
    load(BOTH_KINDS, source)
    monkeypatch.setenv("BUILD_WORKSPACE_DIRECTORY", str(tmp_path / "src"))
    monkeypatch.setenv("TEST_WORKSPACE", "main")
    load(BOTH_KINDS, runfile).test_it()
    assert '"""inline"""' in source.read_text()
    assert (source.parent / "expect/Sample.test_it.expect").read_text() == "file"
    assert list(runfile.parent.iterdir()) == [runfile]
    assert '"""inline"""' not in runfile.read_text()

    with pytest.raises(RuntimeError, match="another repository"):
        load(BOTH_KINDS, tmp_path / "t.runfiles/other/pkg/sample.py").test_it()


def test_under_bazel_test_accepting_names_bazel_run(load, tmp_path, accept):
    with pytest.raises(RuntimeError, match="bazel run TARGET -- --accept"):
        load(BOTH_KINDS, tmp_path / "t.runfiles/main/sample.py").test_it()
