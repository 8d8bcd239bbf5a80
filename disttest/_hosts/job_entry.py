"""What the command does first, in case torchrun or Slurm has started it."""

from __future__ import annotations

import gc
from collections.abc import Sequence

from disttest._config.exit_codes import INTERRUPTED, refuse
from disttest._config.options import PLUGIN_PREFIX
from disttest._hosts import membership
from disttest._hosts.job import JobError


def early_exit_code(pytest_arguments: Sequence[str]) -> int | None:
    """None for a process that is to go on and import torch."""
    if f"{PLUGIN_PREFIX}join-job" not in pytest_arguments:
        membership.stray_torchrun()  # Now, since the variables are about to be cleared.
        return None
    from disttest._hosts import joining

    try:
        job = membership.current_job()
    except JobError as error:
        return refuse(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    if not job.local_rank:
        return None
    gc.enable()
    return joining.stand_by(job)
