"""The store behind a gang's MASTER_PORT, bound before any rank is told the number."""

from __future__ import annotations

import contextlib
import functools
import socket

from disttest._config.environment import LOOPBACK
from disttest._testing import ports

_reservations = contextlib.ExitStack()
_ports: dict[str, int] = {}


def reserved_port(address: str = LOOPBACK) -> int:
    """The MASTER_PORT of all this process's gangs, so that a holder has the right one for each."""
    if address not in _ports:
        _ports[address] = _reservations.enter_context(ports.reserved_port(address))
    return _ports[address]


class HeldStore:
    """A listening socket that becomes a store when a rank connects. Most tests never do."""

    def __init__(self, address: str = LOOPBACK) -> None:
        self.address = address
        family = ports.family_of(address)
        listen = functools.partial(socket.create_server, family=family, backlog=1024)
        try:
            self._listener = listen((address, reserved_port(address)))
        except OSError:  # A child of this process has kept the last gang's listener.
            _ports.pop(address, None)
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
