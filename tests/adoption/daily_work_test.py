"""Coverage, the debugger, and real training code."""

import json

import pytest

from tests.support.runs import ROOT, run_disttest, run_module

LIBRARY = """def branch(rank):
    if rank == 1:
        return "only on rank 1"
    if rank == 9:
        return "never"
"""
COVERED = """
import os, library
def test_branch(world): library.branch(world.rank)
def test_then_crashes(world): os._exit(1)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "covered_test.py").write_text(COVERED)
    return tmp_path


@pytest.mark.parametrize("program", ["disttest", "pytest"])
def test_pytest_cov_counts_a_line_of_rank_1(project, program):
    run = run_module(program, "--cov=library", "--cov-report=json", cwd=project)
    measured = json.loads((project / "coverage.json").read_text())["files"]["library.py"]
    assert (measured["executed_lines"], measured["missing_lines"]) == ([1, 2, 3, 4], [5]), (
        run.output
    )
    assert [path.name for path in project.glob(".coverage*")] == [".coverage"]


def test_bazel_coverage_counts_a_line_of_rank_1(project):
    (project / "manifest").write_text("library.py\n")
    variables = {"COVERAGE_DIR": project, "COVERAGE_MANIFEST": project / "manifest"}
    run_disttest(cwd=project, env=variables)
    lines = (project / "disttest.dat").read_text().splitlines()
    assert [line for line in lines if line.startswith("SF:")] == ["SF:library.py"]
    assert {"DA:3,1", "DA:5,0"} <= set(lines)


DEBUGGED = """
import pytest, torch.distributed as dist

@pytest.mark.distributed(timeout=3)
def test_breakpoint(world):
    secret = 100 + world.rank
    if world.rank == 1:
        breakpoint()
    dist.barrier()

def test_post_mortem(world):
    secret = 200 + world.rank
    assert world.rank != 1
    dist.barrier()

def test_everywhere(world):
    secret = 300 + world.rank
    breakpoint()
    dist.barrier()
"""


@pytest.mark.parametrize("program", ["disttest", "pytest"])
def test_the_debugger_runs_on_its_rank_and_pauses_the_timeout(tmp_path, program):
    (tmp_path / "debugged_test.py").write_text(DEBUGGED)
    outlast_the_timeout = "import time; time.sleep(4)"
    typed = [outlast_the_timeout, "next", *["p secret", "continue"] * 4]
    run = run_module(program, "--pdb", cwd=tmp_path, stdin="\n".join(typed) + "\n")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed"], run.output
    for shown in ("1) 101", "1) 201", "0) 300", "1) 301"):
        assert f"(Pdb rank {shown}" in run.output


def test_quitting_the_debugger_ends_the_run(tmp_path):
    (tmp_path / "debugged_test.py").write_text(DEBUGGED)
    run = run_disttest(cwd=tmp_path, stdin="quit\n")
    assert (run.code, run.outcomes) == (2, {"test_breakpoint[gloo-w2]": "failed"})


def test_the_training_examples_pass():
    run = run_disttest(ROOT / "examples" / "training")
    assert run.outcomes == {
        "test_each_node_downloads_once[gloo-w4-n2]": "passed",
        "test_hsdp_shards_within_a_node_and_replicates_across_nodes[gloo-w4-n2]": "passed",
        "test_ddp[gloo-w2]": "passed",
        "test_fsdp2[gloo-w2]": "passed",
        "test_dtensor[gloo-w2]": "passed",
        "test_checkpoint_is_resharded[gloo-w4]": "passed",
    }, run.output
    assert "CollectiveWarning" not in run.output


def test_lazy_imports_are_paid_by_the_zygote_and_not_by_ranks(tmp_path):
    (tmp_path / "helper.py").write_text(
        "from torch.nn.parallel import DistributedDataParallel as DDP\ndef wrap(m): return DDP(m)\n"
    )
    (tmp_path / "lazy_test.py").write_text(
        """
import sys, pytest, torch, helper

def test_foreseen():
    assert "torch._dynamo" in sys.modules
    helper.wrap(torch.nn.Linear(1, 1))
    assert "torch.utils.benchmark" not in sys.modules
    __import__("torch.utils.benchmark")

@pytest.mark.distributed(fresh=True)
def test_learnt_from_the_last_gang():
    assert "torch.utils.benchmark" in sys.modules
"""
    )
    run = run_disttest(cwd=tmp_path)
    assert list(run.outcomes.values()) == ["passed"] * 2, run.output
