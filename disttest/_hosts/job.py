"""What torchrun or Slurm has told this process about its job, and the job's key."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

KEY_VARIABLE = "DISTTEST_JOB_KEY"
KEY_FILE_VARIABLE = "DISTTEST_JOB_KEY_FILE"
PORT_VARIABLE = "DISTTEST_JOB_PORT"
PATIENCE_VARIABLE = "DISTTEST_JOB_TIMEOUT"
_DEFAULT_KEY_FILE = "~/.config/disttest/job-key"
_DEFAULT_PATIENCE = 120.0
# Below the ports that Linux hands out, and those that torchrun's users pick.
_PORTS = range(20000, 29000)
_SHORTEST_KEY = 32
_MAKE_KEY = "python -c 'import secrets; print(secrets.token_hex())'"


class JobError(Exception):
    """The reason why this process cannot take part in a job, with the remedy."""


@dataclasses.dataclass(frozen=True)
class Job:
    """One process's view of the job."""

    rank: int
    size: int
    node: int
    local_rank: int
    address: str
    """The first host's."""
    port: int
    name: str
    """The same in all of the job's processes, and in no other job's."""
    patience: float
    """The seconds for which the processes wait for each other to start."""
    key: bytes = dataclasses.field(repr=False)

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> Job:
        def number(name: str) -> int:
            if not (text := variables.get(name, "")).isdecimal():
                raise JobError(f"--join-job needs a whole number in {name}, not {text!r}")
            return int(text)

        if all(name in variables for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
            rank, size, local_rank = map(number, ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            node = number("GROUP_RANK") if "GROUP_RANK" in variables else rank - local_rank
            address = variables["MASTER_ADDR"]
            name = " ".join(variables.get(each, "") for each in ("MASTER_PORT", "SLURM_JOB_ID"))
        elif "SLURM_STEP_NUM_TASKS" in variables:
            names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
            rank, size, local_rank, node = (number(f"SLURM_{each}") for each in names)
            address = variables.get("MASTER_ADDR") or first_host(variables["SLURM_STEP_NODELIST"])
            name = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
        else:
            raise JobError(
                "--join-job joins the torchrun or Slurm job that started it, and there is none. "
                "Start it as `torchrun --nnodes N ... -m disttest --join-job`, or with srun"
            )
        if rank >= size or (rank == 0 and local_rank):
            raise JobError(f"rank {rank} of {size}, local rank {local_rank}, is no place in a job")
        port = _PORTS[int.from_bytes(hashlib.sha256(name.encode()).digest()) % len(_PORTS)]
        if PORT_VARIABLE in variables and not 0 < (port := number(PORT_VARIABLE)) < 2**16:
            raise JobError(f"{PORT_VARIABLE} must be a port from 1 to 65535, not {port}")
        patience, key = _patience(variables), _key(variables)
        return cls(rank, size, node, local_rank, address, port, name, patience, key)


def first_host(hosts: str) -> str:
    """Of a list as Slurm writes it, such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _patience(variables: Mapping[str, str]) -> float:
    text = variables.get(PATIENCE_VARIABLE, str(_DEFAULT_PATIENCE))
    if not re.fullmatch(r"\d+(\.\d*)?", text) or not 0 < float(text) < math.inf:
        raise JobError(f"{PATIENCE_VARIABLE} must be a number of seconds above 0, not {text!r}")
    return float(text)


def _key(variables: Mapping[str, str]) -> bytes:
    if key := variables.get(KEY_VARIABLE, "").strip():
        return _long_enough(os.fsencode(key), KEY_VARIABLE)
    path = Path(os.path.expanduser(variables.get(KEY_FILE_VARIABLE) or _DEFAULT_KEY_FILE))
    try:
        with path.open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read(4096).strip()
    except OSError as error:
        raise JobError(
            f"--join-job needs a secret key that all hosts have, but {KEY_VARIABLE} is not set and "
            f"{path} cannot be read ({error.strerror}). Make one with `{_MAKE_KEY}`, and put it in "
            "that variable or, with mode 600, in that file"
        ) from None
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise JobError(f"the key file {path} must be yours and closed to others: chmod 600 it")
    return _long_enough(content, str(path))


def _long_enough(key: bytes, source: str) -> bytes:
    """Anyone who can connect gets the certificate, and can try keys against it at leisure."""
    if len(key) < _SHORTEST_KEY:
        raise JobError(
            f"the key in {source} is too short: it needs {_SHORTEST_KEY} characters, and has "
            f"{len(key)}. Whoever guesses it can run code as you. Make one with `{_MAKE_KEY}`"
        )
    return key
