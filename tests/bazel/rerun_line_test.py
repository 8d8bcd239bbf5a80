"""The command at the end of a failure brings that failure back."""

import shlex

import pytest

from tests.support.runs import run_disttest, run_module

CONFTEST = "def pytest_addoption(parser): parser.addoption('--steps')\n"
SUITE = """
import os, warnings, torch
from absl import flags

NAME = flags.DEFINE_string("name", os.environ.get("NAME", ""), "")

def test_needs_all(world, request):
    if (request.config.option.steps, NAME.value, world.size) == ("3", "a b", 2):
        if torch.initial_seed() != 1234:
            warnings.warn("fails only under -W error")

def test_other(world): pass
"""
SHARED = ["--steps", "3", "-W", "error::UserWarning"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "suite_test.py").write_text(SUITE)
    return tmp_path


def rerun_words(run):
    return shlex.split(run["test_needs_all[gloo-w2]"].text.rpartition("Rerun: ")[2])


def test_the_command_s_line_has_what_bears_on_the_result_and_no_more(project):
    own = ["--world-size", "1,2", "--seed=7", "--case-timeout=90", "--recycle-after=5"]
    others = [*SHARED, "--name=a b", "-xq", "-k", "needs or other", "--report-dir=logs"]
    words = rerun_words(run_disttest(*own, ".", *others, cwd=project))
    assert words == [
        *("disttest", "--world-size=2", "--case-timeout=90", "--seed=7", "--recycle-after=5"),
        *(*SHARED, "--name=a b", "suite_test.py::test_needs_all[gloo-w2]"),
    ]
    assert run_disttest(*words[1:], cwd=project).outcomes == {"test_needs_all[gloo-w2]": "failed"}


def test_plain_pytest_s_line_has_the_prefix(project):
    run = run_module("pytest", "--disttest-seed", "7", *SHARED, cwd=project, env={"NAME": "a b"})
    words = rerun_words(run)
    test = "suite_test.py::test_needs_all[gloo-w2]"
    assert words == ["pytest", "--disttest-seed=7", *SHARED, test]
