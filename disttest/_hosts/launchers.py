"""Finds the launcher that started this process. Its variables count, and not those left over."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from disttest._hosts.job import JobError
from disttest._platform import process_table

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")
# That of the shell which salloc opens. It has a step's variables, for one task.
_INTERACTIVE_STEP = str(0xFFFFFFFA)
_HOW_TO_START = "Start it as `torchrun --nnodes N ... -m disttest --join-job`, or with srun"


def torchrun() -> int | None:
    """The nearest one among this process's ancestors."""
    return next(filter(_is_torchrun, process_table.ancestors()), None)


def is_srun(variables: Mapping[str, str]) -> bool:
    """Whether Slurm's variables give this process's place, as opposed to torchrun's."""
    size, tasks = variables.get("WORLD_SIZE", ""), variables.get("SLURM_STEP_NUM_TASKS", "")
    has_ranks = bool(size) and "RANK" in variables and "MASTER_ADDR" in variables
    has_step = bool(tasks) and variables.get("SLURM_STEP_ID") != _INTERACTIVE_STEP
    if not has_ranks and not has_step:
        raise JobError(
            "--join-job joins the torchrun or Slurm job that started it, and there is none. "
            + _HOW_TO_START
        )
    task = _task(variables) if has_step else None
    for pid in (os.getpid(), *process_table.ancestors()):
        if has_ranks and _is_torchrun(pid):
            return False
        if pid == task:
            if not has_ranks or size == tasks or _inherited_ranks(pid, variables):
                return True
            if size.isdecimal() and tasks.isdecimal() and int(size) > int(tasks):
                return False  # The task runs a launcher of another kind.
            break

    # No launcher vouches for the variables. Stale ones fail to gather a world, unless it is of one.
    slurm = variables.get("SLURM_PROCID"), tasks
    if has_ranks and has_step and (variables["RANK"], size) != slurm:
        raise JobError(
            f"RANK and WORLD_SIZE make this process rank {variables['RANK']} of {size}, but Slurm "
            f"makes it task {slurm[0]} of {tasks}, and which is left over cannot be told. Under "
            "srun, `unset RANK WORLD_SIZE`; otherwise `unset SLURM_STEP_NUM_TASKS`"
        )
    if (tasks if has_step else size) == "1":
        raise JobError(
            f"{'SLURM_STEP_NUM_TASKS' if has_step else 'WORLD_SIZE'} is 1, but neither torchrun "
            "nor srun has started this process, so that may be left over in a shell, and the "
            f"tests would pass in a world of one. {_HOW_TO_START}"
        )
    return has_step


def _is_torchrun(pid: int) -> bool:
    command = process_table.command_line(pid)
    modules = (after for before, after in itertools.pairwise(command[:6]) if before == "-m")
    names = [*map(os.path.basename, command[:2]), *itertools.islice(modules, 1)]
    return any(name in _TORCHRUN for name in names)


def _task(variables: Mapping[str, str]) -> int | None:
    """The process that srun started. A batch script that a task submitted has that one's step."""
    pid, tasks = variables.get("SLURM_TASK_PID", ""), variables["SLURM_STEP_NUM_TASKS"]
    is_batch = tasks == "1" and variables.get("SLURM_NTASKS", tasks) != tasks
    return int(pid) if pid.isdecimal() and not is_batch else None


def _inherited_ranks(task: int, variables: Mapping[str, str]) -> bool:
    """Whether the task had them from its start, so that srun only passed them on."""
    try:
        at_start = os.fsdecode(Path(f"/proc/{task}/environ").read_bytes()).split("\0")
    except OSError:
        return False
    return all(f"{name}={variables[name]}" in at_start for name in ("RANK", "WORLD_SIZE"))
