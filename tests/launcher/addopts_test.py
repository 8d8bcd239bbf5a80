"""The command's options work in pytest's `addopts`, or are refused."""

import pytest

from tests.support.runs import run_disttest, run_module

SETTINGS = {
    "pytest.ini": "[pytest]\ntestpaths = suite\naddopts = {}\n",
    "pyproject.toml": "[tool.pytest.ini_options]\ntestpaths = ['suite']\naddopts = '{}'\n",
}
CONFTEST = "def pytest_addoption(parser): parser.addoption('--flavour')\n"
TEST = """
import os, sys

def test_it(world, pytestconfig, record_property):
    for name in ("slow", "slower"):
        assert sys.modules[name].IMPORTER != os.getpid()
    given = vars(pytestconfig.option)
    names = ("seed", "sanitize", "case_timeout", "share_gpu", "no_share_gpu", "allow")
    record_property("options", [given["flavour"], *(given[f"disttest_{name}"] for name in names)])
"""


def make_project(folder, addopts, settings="pytest.ini"):
    (folder / settings).write_text(SETTINGS[settings].format(addopts))
    (folder / "suite").mkdir()
    (folder / "suite/conftest.py").write_text(CONFTEST)
    (folder / "suite/some_test.py").write_text(TEST)
    for name in ("slow", "slower"):
        (folder / f"{name}.py").write_text("import os\nIMPORTER = os.getpid()\n")


def test_the_command_line_beats_the_variable_which_beats_the_file(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    make_project(
        project,
        "--world-size 4 --seed=3 --case-timeout 100 --share-gpu --preload slow --flavour=sour "
        "--allow NotChecked",
    )
    # Taken for a path, the report's folder would hide pytest.ini.
    variable = f"--seed 4 --case-timeout 200 --preload slower --report-dir {tmp_path}"
    arguments = ["--world-size=1", "--seed=5", "--no-share-gpu", "--allow=BufferRace"]
    run = run_disttest(*arguments, cwd=project, env={"PYTEST_ADDOPTS": variable})
    assert run.outcomes == {"test_it[gloo-w1]": "passed"}, run.output
    options = ["sour", 5, None, 200.0, None, True, ["NotChecked", "BufferRace"]]
    assert run["test_it"].properties["options"] == str(options)


def test_new_interpreters_read_them_too(tmp_path):
    addopts = "--sanitize --world-size 3 --seed=3 --preload slow,slower -n 1"
    make_project(tmp_path, addopts, "pyproject.toml")
    run = run_disttest(cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""})
    assert run.outcomes == {"test_it[gloo-w3]": "passed"}, run.output
    assert run["test_it"].properties["options"] == str([None, 3, True, None, None, None, None])


@pytest.mark.parametrize(
    ("addopts", "variable", "says"),
    [
        ("--join-job", "", "pytest.ini, since disttest acts on it before pytest starts. Move it"),
        ("--report-dir", "-q", "pytest.ini: --report-dir needs a value"),
        ("", "--watch", "--watch cannot be in PYTEST_ADDOPTS"),
        ("", "--seed=x", "in PYTEST_ADDOPTS: --seed must be a whole number"),
        ("", "-k 'a", "in PYTEST_ADDOPTS: No closing quotation"),
    ],
)
def test_a_refusal_says_where_the_option_is(tmp_path, addopts, variable, says):
    make_project(tmp_path, addopts)
    run = run_disttest(cwd=tmp_path, env={"PYTEST_ADDOPTS": variable})
    assert run.output.count(says) == 1, run.output
    assert (run.code, run.cases) == (4, {})


def test_plain_pytest_keeps_the_prefix(tmp_path):
    make_project(tmp_path, "--sanitize")
    run = run_module("pytest", cwd=tmp_path)
    assert run.code == 4
    assert "unrecognized arguments: --sanitize" in run.output
