"""Without any of pytest's private parts, a run loses speed and detail but keeps its verdicts."""

from tests.support.runs import run_disttest

CONFTEST = """
import pytest
from disttest._platform import pytest_private

pytest_private._private = lambda owner, name: None

def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_skipped_late[gloo-w2]":
            item.add_marker(pytest.mark.skip("late"))
"""
TESTS = """
import os, pytest, torch.distributed as dist

@pytest.fixture(scope="module")
def wide():
    yield
    open(f"torn-down-{os.getpid()}", "w").close()

def test_fails(world, wide):
    assert world.rank == 0

@pytest.mark.xfail(raises=KeyError)
def test_xfails(world):
    if world.rank:
        raise KeyError
    dist.barrier()

@pytest.mark.parametrize("n", [1])
def test_passes(n): pass

def test_skipped_late(): assert False
"""


def test_every_verdict_stands(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "some_test.py").write_text(TESTS)
    run = run_disttest(cwd=tmp_path, env={"TESTBRIDGE_TEST_ONLY": "test_"})
    assert run.outcomes == {
        "test_fails[gloo-w2]": "failed",
        "test_xfails[gloo-w2]": "xfailed",
        "test_passes[1-gloo-w2]": "passed",
        "test_skipped_late[gloo-w2]": "skipped",
    }, run.output
    assert run["test_fails"].first_line.startswith("rank 1: AssertionError at some_test.py:10")
    assert len(list(tmp_path.glob("torn-down-*"))) == 2
