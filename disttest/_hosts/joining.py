"""How each process but the job's first gets to that one, and leaves with the run's code."""

from __future__ import annotations

import signal
import socket
import time
from collections.abc import Callable

from disttest._config.exit_codes import INTERRUPTED, refuse
from disttest._hosts import membership, network, tls
from disttest._hosts.host_link import HostLink
from disttest._hosts.job import KEY_VARIABLE, PATIENCE_VARIABLE, Job, JobError
from disttest._hosts.messages import Done, Exit
from disttest._platform import processes

_RETRY_INTERVAL = 0.2
_CONNECT_LIMIT = 5.0


def join(job: Job) -> HostLink:
    deadline, hello = time.monotonic() + job.patience, membership.hello(job)
    while True:
        try:
            link = _connect(job)
        except OSError as error:
            if tls.is_wrong_key(error):
                raise JobError(
                    f"the run at {job.address}:{job.port} has another key, or is another job's. "
                    f"Give every host the same {KEY_VARIABLE} or key file"
                ) from None
            if time.monotonic() >= deadline:
                raise JobError(
                    f"cannot reach the job's first host at {job.address}:{job.port} within "
                    f"{job.patience:g} s: {error.strerror or error}. Read that host's output, and "
                    f"check that the port is open; if it is only slow, raise {PATIENCE_VARIABLE}"
                ) from None
            time.sleep(_RETRY_INTERVAL)
        else:
            link.send(hello)
            return link


def stand_by(job: Job) -> int:
    """All that a process does that is not its host's first. That one forks the host's ranks."""
    try:
        link = join(job)
        while (code := follow(job, link, obey=lambda _: None)) is None:
            link.wait(1)
        return code
    except JobError as error:
        return refuse(error)
    except KeyboardInterrupt:
        return INTERRUPTED


def follow(job: Job, link: HostLink, obey: Callable[[object], None]) -> int | None:
    """Obeys what has come from the first host. Once the run is over, returns the exit code."""
    loss = link.loss
    for message in link.drain():
        if isinstance(message, Exit):
            return _leave(link, message)
        obey(message)
    if not loss:
        return None
    # Each process says why, since torchrun may end the others before they can.
    ignore_stop_signals()
    return refuse(f"lost the job's first host, {job.address}: {loss}")


def _leave(link: HostLink, result: Exit) -> int:
    """No process exits before all know the code, since torchrun ends the others when one fails."""
    ignore_stop_signals()
    if result.message:
        refuse(result.message)
    link.send(Done())
    while link.loss is None:
        link.wait(1)
        list(link.drain())
    return result.code


def ignore_stop_signals() -> None:
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _connect(job: Job) -> HostLink:
    _, address = network.resolve(job.address)
    connection = socket.create_connection((address, job.port), _CONNECT_LIMIT)
    return HostLink(tls.secure(connection, job, is_server=False))
