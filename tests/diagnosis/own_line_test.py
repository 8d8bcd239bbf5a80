"""A report names the user's own line first, then the library call, wherever each is installed."""

import json

import pytest

from tests.support.runs import run_disttest

LIBRARY = """
import torch, torch.distributed as dist

class Metric:
    def compute(self, size):
        return self._gather(size)

    def _gather(self, size):
        dist.broadcast(torch.ones(size), 0)
"""
PROJECT = """
from metrics import Metric

def evaluate(size):
    return Metric().compute(size)
"""
TESTS = """
import importlib, pytest, torch.distributed as dist

@pytest.mark.parametrize("project", {projects})
def test_uneven(world, project):
    importlib.import_module(project).evaluate(1 + world.rank)

def test_on_one_rank(world):
    if world.rank == 0:
        importlib.import_module({projects}[0]).evaluate(1)
    dist.barrier()

def test_raises():
    importlib.import_module({projects}[0]).evaluate(-1)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def install(folder, name, text, built_from=None):
    write(folder / name / "__init__.py", text)
    write(folder / f"{name}-1.dist-info" / "RECORD", f"{name}/__init__.py,,\n")
    if built_from:
        origin = json.dumps({"url": built_from.as_uri(), "dir_info": {}})
        write(folder / f"{name}-1.dist-info" / "direct_url.json", origin)


def assert_own_lines(run, files):
    for project, file in files.items():
        line = run[f"test_uneven[{project}-gloo-w2]"].first_line
        assert line.startswith("rank 1: TensorShapeMismatch at "), run.output
        assert line.partition(": mismatched")[0].endswith(f"{file}:5, via metrics's Metric.compute")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("own_line")


@pytest.fixture(scope="module")
def run(folder):
    project = folder / "project"
    packages = project / ".venv" / "lib" / "python3" / "site-packages"
    install(packages, "metrics", LIBRARY)
    install(packages, "built", PROJECT, built_from=project)
    write(folder / "elsewhere" / "src" / "editable.py", PROJECT)
    write(project / "torch" / "distributed" / "lookalike.py", PROJECT)
    write(
        project / "tests" / "own_test.py", TESTS.format(projects=["editable", "built", "lookalike"])
    )
    path = f"{packages}:{folder}/elsewhere/src:{project}/torch/distributed"
    return run_disttest("tests", cwd=project, env={"PYTHONPATH": path})


def test_in_a_venv(run):
    files = {
        "editable": "src/editable.py",
        "built": "built/__init__.py",
        "lookalike": "torch/distributed/lookalike.py",
    }
    assert_own_lines(run, files)
    assert "editable.py:5, via metrics's Metric.compute: " in run["test_raises"].first_line


def test_of_two_ranks_the_one_inside_a_condition_is_blamed(run):
    assert run["test_on_one_rank"].first_line.startswith("rank 0: Deadlock at ")


def test_each_row_has_its_chain_on_the_terminal_and_the_page(run, folder):
    chain = run["test_on_one_rank"].text.partition("Call chain of rank 0:\n")[2].splitlines()
    assert [line.rpartition("/")[2] for line in chain[:3]] == [
        "own_test.py:10 in test_on_one_rank",
        "editable.py:5 in evaluate",
        "__init__.py:6 in Metric.compute",
    ]
    assert "Call chain of ranks 0-1:" in run["test_uneven[built-gloo-w2]"].text
    (page,) = folder.glob("project/disttest-report/*/report.html")
    assert "metrics/__init__.py:6 in Metric.compute" in page.read_text()


@pytest.mark.parametrize("library", ["pypi_metrics/site-packages", "other_repository", "../target"])
def test_in_runfiles(tmp_path, library):
    runfiles = tmp_path / "own_test.runfiles"
    installed = (runfiles / library).resolve()
    install(installed, "metrics", LIBRARY)
    write(runfiles / "main" / "training.py", PROJECT)
    write(runfiles / "main" / "own_test.py", TESTS.format(projects=["training"]))
    variables = {"PYTHONPATH": installed, "RUNFILES_DIR": runfiles, "TEST_WORKSPACE": "main"}
    run = run_disttest("-k", "uneven", cwd=runfiles / "main", env=variables)
    assert_own_lines(run, {"training": "training.py"})
