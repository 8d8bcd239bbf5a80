"""Plain pytest runs distributed and ordinary tests side by side."""

import pytest

from tests.support.runs import run_module

MIXED = """
import os, pytest, torch, torch.distributed as dist, disttest

torch.cuda.is_available()

@pytest.fixture(scope="module")
def wide():
    yield
    with open("torn-down", "a") as file:
        file.write(os.environ.get("RANK", "-"))

def test_ordinary(wide):
    assert not dist.is_initialized() and "RANK" not in os.environ

def test_fixture(world, wide):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == world.size

@pytest.mark.distributed(world_size=[2, 3])
def test_fails_at_three():
    assert dist.get_rank() != 2

@pytest.mark.xfail(strict=True)
def test_xfail(world):
    assert world.rank == 0

def test_subtests(world, subtests):
    for n in range(2):
        with subtests.test(n=n):
            dist.barrier()

def test_marked_by_the_conftest():
    assert dist.get_world_size() == 3

@pytest.mark.single_process
def test_single():
    assert not dist.is_initialized()

class Case(disttest.DistTestCase):
    def test_method(self):
        self.assertEqual(self.rank, dist.get_rank())
"""
CONFTEST = """
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        if "by_the_conftest" in item.name:
            item.add_marker(pytest.mark.distributed(world_size=3))
"""
OUTCOMES = {
    "test_ordinary": "passed",
    "test_single": "passed",
    "test_fixture[gloo-w2]": "passed",
    "test_fails_at_three[gloo-w2]": "passed",
    "test_xfail[gloo-w2]": "xfailed",
    "test_subtests[gloo-w2]": "passed",
    "test_method[gloo-w2]": "passed",
    "test_fails_at_three[gloo-w3]": "failed",
    "test_marked_by_the_conftest[gloo-w3]": "passed",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "mixed_test.py").write_text(MIXED)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    return tmp_path


def run_pytest(*args, **options):
    return run_module("pytest", "--strict-markers", *args, **options)


def test_side_by_side_and_then_the_last_failed(project):
    run = run_pytest("-v", cwd=project)
    assert run.outcomes == OUTCOMES, run.output
    assert run["test_fails_at_three[gloo-w3]"].first_line.startswith("rank 2: AssertionError")
    assert "Rerun: pytest 'mixed_test.py::test_fails_at_three[gloo-w3]'" in run.output
    assert "SUBPASSED(n=1)" in run.output
    assert sorted((project / "torn-down").read_text()) == ["-", "0", "1"]
    assert run_pytest("--lf", cwd=project).outcomes == {"test_fails_at_three[gloo-w3]": "failed"}


def test_keywords_options_and_exitfirst(project):
    run = run_pytest("--disttest-world-size=3,4", "-k", "fixture or three", "-x", cwd=project)
    assert run.outcomes == {
        "test_fixture[gloo-w3]": "passed",
        "test_fails_at_three[gloo-w3]": "failed",
    }


def test_node_ids(project):
    ids = ["mixed_test.py::test_fails_at_three[gloo-w2]", "mixed_test.py::Case::test_method"]
    run = run_pytest(*ids, cwd=project)
    assert run.outcomes == {
        "test_fails_at_three[gloo-w2]": "passed",
        "test_method[gloo-w2]": "passed",
    }


def test_xdist(project):
    run = run_pytest("-n", "2", cwd=project)
    assert run.outcomes == OUTCOMES, run.output
    assert run["test_fails_at_three[gloo-w3]"].message.startswith("rank 2: AssertionError")


def test_a_project_that_does_not_use_it_notices_nothing(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = distributed: needs our cluster\n")
    (tmp_path / "own_test.py").write_text(
        """
import os, sys, pytest

@pytest.fixture
def world(): return "hello"

def test_b_own_fixture(world): assert world == "hello"

@pytest.mark.distributed
def test_a_own_marker(): assert "RANK" not in os.environ

def test_no_torch(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("disttest")
    assert "torch" not in sys.modules
"""
    )
    run = run_pytest("-W", "error", cwd=tmp_path)
    assert list(run.outcomes.items()) == [
        ("test_b_own_fixture", "passed"),
        ("test_a_own_marker", "passed"),
        ("test_no_torch", "passed"),
    ]
    assert "disttest:" not in run.output
