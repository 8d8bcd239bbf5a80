"""The store behind a gang's MASTER_PORT, bound before any rank is told the number."""

from __future__ import annotations

import functools
import socket

from disttest._config.environment import LOOPBACK


def reserved_port(address: str = LOOPBACK) -> int:
    """The MASTER_PORT of all this process's gangs, so that a holder has the right one for each."""
    return int(_reservation(address).getsockname()[1])


@functools.cache
def _reservation(address: str) -> socket.socket:
    """A bound socket keeps the system from giving its port away, yet lets a listener have it."""
    reservation = socket.socket(_family(address))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((address, 0))
    return reservation


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class HeldStore:
    """A listening socket that becomes a store when a rank connects. Most tests never do."""

    def __init__(self, address: str = LOOPBACK) -> None:
        self.address = address
        listen = functools.partial(socket.create_server, family=_family(address), backlog=1024)
        try:
            self._listener = listen((address, reserved_port(address)))
        except OSError:  # A child of this process has kept the last gang's listener.
            _reservation.cache_clear()
            self._listener = listen((address, reserved_port(address)))
        self.port: int = self._listener.getsockname()[1]
        self._store: object = None

    def fileno(self) -> int | None:
        """What becomes readable when a rank connects; None once it is served."""
        return self._listener.fileno() if self._store is None else None

    def serve(self) -> None:
        import torch.distributed as dist

        self._store = dist.TCPStore(
            self.address,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
        )

    def close(self) -> None:
        self._listener.close()
        self._store = None
