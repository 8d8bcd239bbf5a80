"""Whether this process is part of a job. That is read once, before the variables are cleared."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import signal
import socket
import sys
from pathlib import Path

from disttest._config import environment, process_context
from disttest._hosts import interfaces, launchers
from disttest._hosts.job import KEY_VARIABLE, Job, JobError
from disttest._hosts.messages import Hello
from disttest._platform import processes

_PACKAGE = Path(__file__).parent.parent


@functools.cache
def current_job() -> Job:
    """Also sets this process up for it."""
    process_context.current.is_srun_task = is_srun = launchers.is_srun(os.environ)
    job = Job.read(os.environ, is_srun)
    if importlib.util.find_spec("cryptography") is None:
        raise JobError(
            "--join-job needs the package cryptography on every host: pip install cryptography, "
            "or add it to the packages that disttest gets from Bazel"
        )
    os.environ.pop(KEY_VARIABLE, None)  # Tests have no use for it, and print their variables.
    if launchers.torchrun() == os.getppid():  # Its group's signals do not reach its workers.
        processes.die_with(os.getppid(), signal.SIGTERM)
    if job.local_rank == 0:
        interfaces.choose(job)
    return job


@functools.cache
def stray_torchrun() -> str | None:
    """The refusal for a run that a live torchrun has started several times over."""
    size = os.environ.get("WORLD_SIZE", "")
    is_ours = os.environ.get("TORCHELASTIC_RUN_ID", environment.RUN_ID) == environment.RUN_ID
    if is_ours or not size.isdecimal() or int(size) < 2 or launchers.torchrun() is None:
        return None
    return (
        f"torchrun has started {size} of these processes, and each would run the tests in a "
        "private world. Add --join-job (to pytest, --disttest-join-job), or drop torchrun"
    )


def hello(job: Job) -> Hello:
    versions = {}
    if job.local_rank == 0:  # The others run nothing.
        python = "{}.{}".format(*sys.version_info)
        versions = {"Python": python, "torch": _torch_version(), "disttest": _own_digest()}
    host, cpus = socket.gethostname(), frozenset(os.sched_getaffinity(0))
    return Hello(job.rank, job.size, job.node, job.local_rank, host, versions, cpus)


def _torch_version() -> str:
    spec = importlib.util.find_spec("torch")
    text = (
        Path(spec.origin).with_name("version.py").read_text("utf-8") if spec and spec.origin else ""
    )
    found = re.search(r"^__version__\W+([^'\"]+)", text, re.M)
    return found[1] if found else "none"


def _own_digest() -> str:
    """Two checkouts of one release may well differ in what they say to each other."""
    sources = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    return f"with the digest {hashlib.sha256(sources).hexdigest()[:8]}"
