"""The store behind a gang's MASTER_PORT, bound before any rank is told the number."""

from __future__ import annotations

import socket

from disttest._config.environment import LOOPBACK


class HeldStore:
    """A listening socket that becomes a store when a rank connects. Most tests never do."""

    def __init__(self, address: str = LOOPBACK) -> None:
        self.address = address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=1024)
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
