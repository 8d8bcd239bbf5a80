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

from disttest._config.environment import LOOPBACK
from disttest._frozen import frozen
from disttest._hosts import network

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


@frozen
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
    def read(cls, variables: Mapping[str, str], is_srun: bool = False) -> Job:
        def number(name: str) -> int:
            if not (text := variables.get(name, "")).isdecimal():
                raise JobError(f"--join-job needs a whole number in {name}, not {text!r}")
            return int(text)

        if is_srun:
            names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
            rank, size, local_rank, node = (number(f"SLURM_{each}") for each in names)
            address = _slurm_address(variables)
            name = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
        else:
            rank, size, local_rank = map(number, ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            node = number("GROUP_RANK") if "GROUP_RANK" in variables else rank - local_rank
            is_one_host = variables.get("LOCAL_WORLD_SIZE") == str(size)
            address = LOOPBACK if is_one_host else variables["MASTER_ADDR"]
            name = variables.get("MASTER_PORT", "")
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


def _slurm_address(variables: Mapping[str, str]) -> str:
    """MASTER_ADDR is the user's choice of a network, unless it is plainly left from another job."""
    if not (hosts := variables.get("SLURM_STEP_NODELIST")):
        raise JobError("--join-job needs the step's nodes in SLURM_STEP_NODELIST, as srun sets it")
    if hosts == first_host(hosts):
        return LOOPBACK
    given, tasks = variables.get("MASTER_ADDR", ""), variables["SLURM_STEP_NUM_TASKS"]
    is_stale = "RANK" in variables and variables.get("WORLD_SIZE", tasks) != tasks
    return first_host(hosts) if not given or is_stale or network.means_loopback(given) else given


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
