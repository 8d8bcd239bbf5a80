"""Whose variables a process believes, below stand-ins for srun, torchrun and a user's scripts."""

import subprocess
import sys

import pytest

from tests.nodes.hosts import KEY
from tests.support.runs import PATIENCE, user_environment

PROGRAM = """
import os
from disttest._hosts import job, launchers
try:
    found = job.Job.read(os.environ, launchers.is_srun(os.environ))
    print(f"rank {found.rank} of {found.size} at {found.address} as {found.name!r}")
except job.JobError as error:
    print(error)
"""


def ranks(rank, size):
    return f"RANK={rank} WORLD_SIZE={size} LOCAL_RANK=0 MASTER_ADDR=master MASTER_PORT=5"


def step(task, tasks, more=""):
    return (
        f"SLURM_PROCID={task} SLURM_STEP_NUM_TASKS={tasks} SLURM_NTASKS={tasks} SLURM_LOCALID=0 "
        f"SLURM_NODEID={task} SLURM_STEP_NODELIST=gpu[1-4] SLURM_JOB_ID=7 SLURM_STEP_ID=0 {more}"
    )


def srun(*arguments):
    return f"sh srun {step(*arguments)}"


def shell(variables):
    return f"sh shell {variables}"


def torchrun(*arguments):
    return f"sh torchrun {ranks(*arguments)}"


SLURMS, TORCHRUNS = "rank 1 of 2 at gpu1 as '7.0'", "rank 3 of 4 at master as '5'"
SALLOC = srun(0, 1, "SLURM_STEP_ID=4294967290")
CASES = {
    "srun": ([srun(1, 2)], SLURMS),
    "srun with stale ranks": ([shell(ranks(0, 1)), srun(1, 2)], SLURMS),
    "srun with stale ranks of a larger job": ([shell(ranks(3, 4)), srun(1, 2), shell("")], SLURMS),
    "srun with stale ranks of its size": ([shell(ranks(0, 2)), srun(1, 2)], "rank 1 of 2"),
    "srun with a stale loopback": ([shell("MASTER_ADDR=localhost"), srun(1, 2)], SLURMS),
    "srun with a chosen address": ([shell("MASTER_ADDR=ib1"), srun(1, 2)], "1 of 2 at ib1"),
    "srun on one host": ([srun(1, 2, "SLURM_STEP_NODELIST=a MASTER_ADDR=b")], "at 127.0.0.1"),
    "srun of one task": ([srun(0, 1)], "rank 0 of 1 at"),
    "srun of a script that copies its place": ([srun(1, 2), shell(ranks(1, 2))], "2 at master"),
    "srun of a script that sets stale ranks": ([srun(1, 2), shell(ranks(0, 1))], "cannot be told"),
    "srun of another launcher": ([srun(1, 2), shell(ranks(3, 4))], TORCHRUNS),
    "srun under torchrun": ([torchrun(0, 1), srun(1, 2)], SLURMS),
    "torchrun under srun": ([srun(1, 2), torchrun(3, 4)], TORCHRUNS),
    "torchrun under srun of its size": ([srun(1, 4), torchrun(3, 4), shell("")], TORCHRUNS),
    "torchrun with a stale step": ([shell(step(0, 1)), torchrun(3, 4)], TORCHRUNS),
    "torchrun in salloc": ([SALLOC, torchrun(3, 4)], TORCHRUNS),
    "torchrun of one process": ([torchrun(0, 1)], "rank 0 of 1 at"),
    "torchrun on one host": ([shell("LOCAL_WORLD_SIZE=4"), torchrun(3, 4)], "at 127.0.0.1"),
    "ranks set by hand": ([shell(ranks(3, 4))], TORCHRUNS),
    "both sets and no launcher": ([shell(ranks(0, 1)), shell(step(1, 2))], "unset RANK WORLD_SIZE"),
    "stale ranks alone": ([shell(ranks(0, 1))], "WORLD_SIZE is 1, but neither"),
    "salloc alone": ([SALLOC], "and there is none"),
    "sbatch alone": ([shell("SLURM_PROCID=0 SLURM_NTASKS=4")], "and there is none"),
    "sbatch from a task": ([srun(0, 1, "SLURM_NTASKS=4")], "SLURM_STEP_NUM_TASKS is 1, but"),
}


@pytest.mark.parametrize(("parents", "expected"), CASES.values(), ids=CASES)
def test_the_launcher_that_started_the_process_wins(tmp_path, parents, expected):
    (tmp_path / "srun").write_text('exec env SLURM_TASK_PID=$$ "$@"')
    for name in ("shell", "torchrun"):
        (tmp_path / name).write_text('env "$@"; exit')
    command = [*" ".join(parents).split(), sys.executable, "-c", PROGRAM]
    variables = user_environment(DISTTEST_JOB_KEY=KEY)
    said = subprocess.check_output(command, cwd=tmp_path, env=variables, timeout=PATIENCE)
    assert expected in said.decode()
