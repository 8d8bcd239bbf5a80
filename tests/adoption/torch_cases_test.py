"""Classes built on torch's test cases run unchanged, with our verdicts."""

from pathlib import Path

import pytest

import disttest
from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "torch_cases.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("torch_cases")


@pytest.fixture(scope="module")
def run(folder):
    return run_disttest(SCENARIO, "-pno:cacheprovider", cwd=folder, env={"PYTHONHASHSEED": ""})


@pytest.mark.parametrize(
    "test",
    [
        "test_passes",
        "test_expected_exit",
        "test_expected_abort",
        "test_any_exit",
        "test_dtensor",
        "test_1_first",
        "test_2_same_processes",
        "test_4_after_a_failure",
        "test_has_its_own_world_size",
        "test_threads",
        "test_makes_its_own_group",
        "test_makes_it_unseen[gloo-w2]",
        "test_expects_no_group[gloo-w2]",
        "test_uses_our_group[gloo-w2]",
        "test_replaces_our_group[gloo-w2]",
    ],
)
def test_passes(run, test):
    assert run.cases[test].outcome == "passed", run.cases[test].text


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        ("test_raises", "AssertionError"),
        ("test_segfaults_at_the_end", "ProcessFailure"),
        ("test_deadlocks", "Deadlock"),
        ("test_exits_silently", "ProcessFailure"),
        ("test_crashes_at_exit", "ProcessFailure"),
        ("test_3_raises", "AssertionError"),
    ],
)
def test_failures_name_the_rank_and_the_line(run, test, kind):
    assert run[test].first_line.startswith(f"rank 1: {kind}"), run[test].text
    assert marked_line(SCENARIO, test) in run[test].first_line


def test_a_case_that_never_starts_its_ranks_fails(run):
    assert run["test_never_runs"].outcome == "failed"
    assert "_spawn_processes" in run["test_never_runs"].text


def test_the_usual_exit_of_a_failed_rank_is_no_second_failure(run):
    assert "ProcessFailure" not in run["test_raises"].text


def test_exit_codes_must_be_the_expected_ones(run):
    assert "expects exit code 5" in run["test_expected_exit_that_never_comes"].first_line
    assert run["test_unexpected_exit"].first_line.startswith("rank 2: ProcessFailure")


def test_a_plain_test_that_fails_on_one_rank_is_not_run_again_without_it(run):
    assert run["test_fails_on_one_of_our_ranks"].first_line.startswith("rank 1: AssertionError")


def test_warnings_and_doubts_are_passed_on(run):
    assert run["test_warns"].outcome == "passed"
    assert "UserWarning: from a rank" in run.output
    assert "CollectiveWarning: the test never waited for this all_reduce" in run.output


def test_ranks_have_hash_seeds_that_differ_and_follow_from_the_seed(run, folder, tmp_path):
    def hashes(place):
        return [(place / f"hash-{rank}").read_text() for rank in range(3)]

    def hashes_with(*options, is_given=False):
        variables = {} if is_given else {"PYTHONHASHSEED": ""}
        options += ("-k", "test_shows_its_hash", "-pno:cacheprovider")
        assert run_disttest(SCENARIO, *options, cwd=tmp_path, env=variables).code == 0
        return hashes(tmp_path)

    assert "mismatched all_reduce" in run["test_orders_by_a_set"].first_line
    assert len(set(hashes(folder))) == 2
    assert hashes_with() == hashes(folder)
    assert set(hashes_with("--seed=5")).isdisjoint(hashes(folder))
    assert len(set(hashes_with(is_given=True))) == 1


def test_an_infrastructure_failure_is_told_as_for_any_test(tmp_path):
    (tmp_path / "lost_test.py").write_text(
        """
import os, signal
from torch.testing._internal.common_distributed import MultiProcessTestCase

class Case(MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_kills_its_zygote(self):
        os.kill(os.getppid(), signal.SIGKILL)
"""
    )
    variables = {"TEST_INFRASTRUCTURE_FAILURE_FILE": tmp_path / "blame"}
    run = run_disttest(cwd=tmp_path, env=variables)
    assert (run.code, run["launcher"].outcome) == (4, "error"), run.output
    assert "the process that forks the ranks was killed" in (tmp_path / "blame").read_text()


def test_skips_keep_their_reasons(run):
    assert run["test_skip_code"].outcome == run["test_skip_exception"].outcome == "skipped"
    assert "Need at least 8" in run["test_skip_code"].message
    assert run["test_skip_exception"].message == "its own reason"


def test_a_file_that_spawns_its_own_ranks_runs_once(tmp_path):
    (tmp_path / "spawning_test.py").write_text(
        """
import os, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.barrier()

def test_spawns(tmp_path):
    assert "RANK" not in os.environ
    mp.spawn(work, (tmp_path / "store",), nprocs=2)
"""
    )
    run = run_disttest("--single-process", "--world-size=2,3", cwd=tmp_path)
    assert run.outcomes == {"test_spawns": "passed"}, run.output


@pytest.mark.parametrize("finish", ["def pytest_sessionfinish():\n    pytest.pool.terminate()", ""])
def test_a_conftest_may_start_a_pool_on_a_fixed_port(tmp_path, finish):
    (tmp_path / "conftest.py").write_text(
        f"""
import multiprocessing, os, pytest, torch.distributed as dist

def join(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{disttest.free_port()}")
    dist.init_process_group("gloo", rank=rank, world_size=2)

def pytest_sessionstart():
    pytest.pool = multiprocessing.Pool(2)
    pytest.pool.map(join, range(2), chunksize=1)

{finish}
"""
    )
    (tmp_path / "pool_test.py").write_text(
        """
import pytest, torch, torch.distributed as dist

def total(_):
    ones = torch.ones(1)
    dist.all_reduce(ones)
    return ones.item()

def test_fails(): assert False
def test_on_the_pool(): assert pytest.pool.map(total, range(2), chunksize=1) == [2, 2]
"""
    )
    run = run_disttest("--single-process", cwd=tmp_path)
    assert run.outcomes == {"test_fails": "failed", "test_on_the_pool": "passed"}, run.output
