"""An xfail covers what each rank expected, and nothing that happens beside it."""

import pytest

from tests.support.runs import run_disttest

CONFTEST = """
import pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if getattr(item, "rejected_in", None) == call.when:
        report.outcome, report.longrepr = "failed", "the plugin says no"
    return report
"""
TESTS = """
import os, unittest, pytest, torch.distributed as dist

@pytest.mark.xfail(os.getenv("RANK") == "0", reason="rank 0 only")
def test_both_exit():
    dist.barrier()
    os._exit(3)

@pytest.mark.xfail(strict=True)
@pytest.mark.distributed(phases=[2, 1])
@pytest.mark.parametrize("when", ["call", "teardown"])
def test_early_phase(world, request, when):
    if world.rank == 1:
        request.node.rejected_in = when
    assert world.phase == 0

@pytest.mark.xfail(strict=True)
@pytest.mark.parametrize(("failing", "when"), [(0, "call"), (0, "teardown"), (1, "teardown")])
def test_beside(world, request, failing, when):
    if world.rank == 1:
        request.node.rejected_in = when
    assert world.rank != failing

@pytest.mark.xfail(raises=ZeroDivisionError)
def test_peer_loses_its_connection(world):
    if world.rank == 0:
        dist.destroy_process_group()
        raise ZeroDivisionError
    dist.barrier()

class TestUnittest(unittest.TestCase):
    @unittest.expectedFailure
    @pytest.mark.distributed(phases=[2, 1])
    def test_last_phase(self):
        self.assertEqual(dist.get_world_size(), 2)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xfail")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "marked_test.py").write_text(TESTS)
    return run_disttest(cwd=folder)


def test_the_mark_of_one_rank_does_not_cover_the_death_of_another(run):
    assert run["test_both_exit"].outcome == "failed"
    assert "exited with code 3" in run["test_both_exit"].first_line


@pytest.mark.parametrize(
    "test",
    [
        "test_early_phase[call-gloo-w2]",
        "test_early_phase[teardown-gloo-w2]",
        "test_beside[0-call-gloo-w2]",
        "test_beside[0-teardown-gloo-w2]",
        "test_beside[1-teardown-gloo-w2]",
    ],
)
def test_a_failure_by_a_plugin_is_not_covered(run, test):
    assert run.cases[test].outcome == "failed"
    assert run.cases[test].first_line == "rank 1: Failed: the plugin says no"


@pytest.mark.parametrize("test", ["test_peer_loses_its_connection", "test_last_phase"])
def test_what_was_expected_is_still_covered(run, test):
    assert run[test].outcome == "xfailed"
