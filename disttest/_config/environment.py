"""The variables that a rank gets, and those that it must not inherit."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping

from disttest._protocol.places import Place

LOOPBACK = "127.0.0.1"
RUN_ID = "disttest"
RUN_ID_VARIABLE = "TORCHELASTIC_RUN_ID"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
AGENT_STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"

# A user's own value wins over each of these.
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    **dict.fromkeys(INTERFACE_VARIABLES, "lo"),
}


def prepare_for_torch() -> None:
    """To be called before torch is imported, which is when it sizes its thread pools."""
    of_any_rank = rank_variables(Place(0, 0, (1,)), port=0)
    for name in list(os.environ):
        if name in of_any_rank or name.startswith("TORCHELASTIC_"):
            del os.environ[name]
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, threads if name.endswith("_THREADS") else value)


def rank_variables(place: Place, port: int, address: str = LOOPBACK) -> dict[str, str]:
    """Those that torchrun would set."""
    rank, size = str(place.rank), str(place.size)
    # By this one Lightning changes how it starts, which tests for one node are not written for.
    run_id = {RUN_ID_VARIABLE: RUN_ID} if len(place.layout) > 1 else {}
    return run_id | {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": str(place.local_rank),
        "LOCAL_WORLD_SIZE": str(place.local_size),
        "GROUP_RANK": str(place.node),
        "GROUP_WORLD_SIZE": str(len(place.layout)),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def slurm_variables(place: Place) -> dict[str, str]:
    """A host's ranks are all forked by its first task, and must not all pass for that one."""
    return {
        "SLURM_PROCID": str(place.rank),
        "SLURM_LOCALID": str(place.local_rank),
        "SLURM_NTASKS": str(place.size),
        "SLURM_NTASKS_PER_NODE": str(place.local_size),
    }


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards restores each variable, unless the block has changed it on purpose."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) != variables[name]:
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def enter(variables: Mapping[str, str], inherits: bool) -> None:
    """Gives this fork of a zygote a rank's variables, beside the zygote's own or in their place."""
    if inherits:
        os.environ.update(variables)
    else:
        replace_variables({"TMPDIR": os.environ["TMPDIR"], **variables})
    tempfile.tempdir = variables.get("TMPDIR", tempfile.tempdir)


def replace_variables(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
