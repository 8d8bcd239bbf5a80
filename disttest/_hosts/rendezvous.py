"""The first process's listener, which is open only until the job's other processes have joined."""

from __future__ import annotations

import collections
import contextlib
import itertools
import queue
import socket
import sys
import threading
import time
from typing import NamedTuple

from disttest._config.environment import LOOPBACK
from disttest._hosts import interfaces, network, tls
from disttest._hosts.host_link import HostLink
from disttest._hosts.job import KEY_VARIABLE, PATIENCE_VARIABLE, PORT_VARIABLE, Job, JobError
from disttest._hosts.messages import Hello
from disttest._platform import infrastructure

# Strangers that connect and say nothing must not use up the threads, nor keep a member out.
_MOST_HANDSHAKES = 256
_MOST_RANKS_NAMED = 8
# After a misfit, the processes that are trying to connect get this long to come and hear of it.
_LAST_CALL = 2.0


class Peer(NamedTuple):
    """Another process of the job."""

    hello: Hello
    link: HostLink


class Rendezvous:
    """The gathering of a job's processes."""

    def __init__(self, job: Job) -> None:
        self.peers: list[Peer] = []
        """All that have come with the key, even those that do not fit the job."""
        self.address = job.address
        """This host's, as the others can reach it."""
        self._listens_everywhere = False
        self._job = job
        self._arrivals: queue.SimpleQueue[Peer] = queue.SimpleQueue()
        self._strangers: collections.deque[socket.socket] = collections.deque()
        self._wrong_keys: dict[str, None] = {}

    def gather(self) -> None:
        job = self._job
        infrastructure.allow_many_files()
        tls.context(job, True)  # Made here once, and not by every thread that greets.
        with self._listen() as listener:
            threading.Thread(target=self._accept_all, args=[listener], daemon=True).start()
            try:
                self._admit_all()
            finally:
                listener.shutdown(socket.SHUT_RDWR)
        if self._listens_everywhere:
            reached = (peer.link.own_address for peer in self.peers)
            self.address = next(itertools.filterfalse(network.means_loopback, reached), LOOPBACK)
            if self.address != LOOPBACK:
                interfaces.confirm(self.address)

    def _admit_all(self) -> None:
        deadline, misfit = time.monotonic() + self._job.patience, None
        try:
            while misfit or len(self.peers) < self._job.size - 1:
                seconds = _LAST_CALL if misfit else max(0, deadline - time.monotonic())
                self.peers.append(peer := self._arrivals.get(timeout=seconds))
                misfit = misfit or self._misfit(peer.hello)
        except queue.Empty:
            raise JobError(misfit or self._who_is_missing()) from None

    def _listen(self) -> socket.socket:
        job = self._job
        try:
            family, self.address = network.resolve_once(job.address)
            self._listens_everywhere = not network.can_serve_at(job.address)
            bound = "" if self._listens_everywhere else self.address
            listener = socket.create_server((bound, job.port), family=family, backlog=4096)
        except OSError as error:
            raise JobError(
                f"cannot listen at {job.address}:{job.port}: {error.strerror or error}. "
                f"{PORT_VARIABLE} sets the port"
            ) from None
        if self._listens_everywhere:
            print(
                f"disttest: other hosts cannot reach a listener that binds {job.address} here, so "
                f"listening on all addresses, at port {job.port}",
                file=sys.stderr,
                flush=True,
            )
        return listener

    def _accept_all(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, address = listener.accept()
            except ConnectionError:
                continue
            except OSError:
                return
            self._strangers.append(connection)
            with contextlib.suppress(OSError, IndexError):
                if len(self._strangers) > _MOST_HANDSHAKES:
                    self._strangers.popleft().shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._greet, args=[connection, address[0]], daemon=True).start()

    def _greet(self, connection: socket.socket, address: str) -> None:
        try:
            with connection:  # TLS takes over a copy, so that this one can still be shut down.
                link = HostLink(tls.secure(connection.dup(), self._job, is_server=True))
        except OSError as error:
            if tls.is_wrong_key(error) and len(self._wrong_keys) < _MOST_RANKS_NAMED:
                self._wrong_keys[address] = None
            return
        finally:
            with contextlib.suppress(ValueError, IndexError, RuntimeError):
                self._strangers.remove(connection)
        while link.loss is None:
            link.wait(1)
            for hello in link.drain():
                if isinstance(hello, Hello):
                    self._arrivals.put(Peer(hello, link))
                    return
        link.close()

    def _misfit(self, hello: Hello) -> str | None:
        job, here = self._job, socket.gethostname()
        if hello.size != job.size:
            return (
                f"rank {hello.rank} on {hello.host} has WORLD_SIZE {hello.size}, but rank 0 on "
                f"{here} has WORLD_SIZE {job.size}. Start every host with the same numbers of "
                "nodes and processes, and end any process that is left of an earlier job"
            )
        hosts = [peer.hello.host for peer in self.peers if peer.hello.rank == hello.rank]
        if len(hosts) > 1:
            return (
                f"two processes are rank {hello.rank}, on {' and on '.join(hosts)}. Give each "
                "its own RANK, and end any process that is left of an earlier job"
            )
        return None

    def _who_is_missing(self) -> str:
        job, present = self._job, {peer.hello.rank for peer in self.peers}
        missing = [str(rank) for rank in range(1, job.size) if rank not in present]
        shown = [*missing[:_MOST_RANKS_NAMED], *["..."] * (len(missing) > _MOST_RANKS_NAMED)]
        hosts = dict.fromkeys([socket.gethostname(), *(each.hello.host for each in self.peers)])
        text = (
            f"{len(missing)} of the job's {job.size} processes did not join at {job.address}:"
            f"{job.port} within {job.patience:g} s: ranks {', '.join(shown)}. Those that did are "
            f"on {', '.join(hosts)}. "
        )
        if self._wrong_keys:
            return text + f"{', '.join(self._wrong_keys)} came with another {KEY_VARIABLE}"
        if self._listens_everywhere:
            text += f"Check that {job.address} leads to this host, or set MASTER_ADDR. "
        elif network.means_loopback(job.address):
            text += "No other host can reach that address. "
        return (
            text + f"Read the missing host's output; if it is only slow, raise {PATIENCE_VARIABLE}"
        )
