"""Chooses the network of a host's ranks, before the processes that fork them start."""

from __future__ import annotations

import os
import socket
import sys
import time

from disttest._config.environment import INTERFACE_VARIABLES
from disttest._hosts import network
from disttest._hosts.job import PATIENCE_VARIABLE, Job, JobError

_RETRY_INTERVAL = 0.5
_chosen: set[str] = set()
"""The variables that the user has left to us."""


def choose(job: Job) -> None:
    _await_name(job)
    if job.rank == 0 and not network.can_serve_at(job.address):
        interface = network.main_interface()
    else:
        interface = network.interface_towards(job.address, job.port)
    _chosen.update(name for name in INTERFACE_VARIABLES if name not in os.environ)
    os.environ.update(dict.fromkeys(_chosen, interface or "lo"))


def confirm(address: str) -> None:
    """For a first host that had to guess, now that the others have reached it at that address."""
    right = network.interface_with(address)
    if wrong := sorted(name for name in _chosen if os.environ.get(name) != right):
        settings = " ".join(f"{name}={right}" for name in wrong)
        raise JobError(
            f"the other hosts reach {socket.gethostname()} at {address}, but its ranks would use "
            f"another interface. Set MASTER_ADDR to that address, or set {settings} there"
        )


def _await_name(job: Job) -> None:
    """Kubernetes, for one, gives a host its name only after its processes have started."""
    deadline, has_said = time.monotonic() + job.patience, False
    while True:
        try:
            network.resolve_once(job.address)
            return
        except UnicodeError:
            raise JobError(f"MASTER_ADDR must be a host's name, not {job.address!r}") from None
        except OSError as error:
            problem = f"the first host's name, {job.address}, does not resolve ({error.strerror})"
        if time.monotonic() >= deadline:
            raise JobError(
                f"{problem}. Set MASTER_ADDR to that host's address; if its name is only slow to "
                f"appear, raise {PATIENCE_VARIABLE}"
            )
        if not has_said:
            print(f"disttest: {problem}; waiting", file=sys.stderr, flush=True)
            has_said = True
        time.sleep(_RETRY_INTERVAL)
