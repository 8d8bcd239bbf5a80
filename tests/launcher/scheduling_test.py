"""Ranks get Linux's batch scheduling policy, and a single_process test keeps the command's."""

import os

import pytest

from tests.support.runs import run_disttest

TESTS = """
import os, pytest

def policies():
    return {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

def test_rank():
    assert policies() == {os.SCHED_BATCH}

@pytest.mark.single_process
def test_single_process():
    assert policies() == {os.SCHED_OTHER}
"""


@pytest.mark.skipif(os.sched_getscheduler(0) != os.SCHED_OTHER, reason="needs the usual policy")
def test_only_ranks_change_policy_and_gloos_threads_with_them(tmp_path):
    (tmp_path / "some_test.py").write_text(TESTS)
    run = run_disttest(cwd=tmp_path)
    assert list(run.outcomes.values()) == ["passed", "passed"], run.output
