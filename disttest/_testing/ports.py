"""TCP ports on loopback, for tests that make their own group."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator

from disttest._config.environment import LOOPBACK


@contextlib.contextmanager
def reserved_port(address: str = LOOPBACK) -> Iterator[int]:
    """A port that the kernel gives to nobody else meanwhile, but on which a store can listen.

    Linux lets sockets that set SO_REUSEADDR, as torch's do, share a port while only one listens.
    """
    with socket.socket(family_of(address)) as holder:
        holder.bind((address, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def free_port() -> int:
    """A port that was free a moment ago. Another process may take it: prefer a file store."""
    with reserved_port() as port:
        return port
