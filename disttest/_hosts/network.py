"""Finds this host's way to the first host of a job. It sends nothing."""

from __future__ import annotations

import re
import socket


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """One address for the name, and the same one wherever it has both kinds."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] is not socket.AF_INET)
    return family, str(address[0])


def means_loopback(host: str) -> bool:
    """Whether it does so on every host. A host's own name may do so on that host alone."""
    return bool(re.fullmatch(r"localhost(\..*)?|127\.[\d.]+|::1", host))


def interface_towards(host: str, port: int) -> str | None:
    import psutil

    try:
        family, address = resolve(host, port)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))
            own = probe.getsockname()[0].partition("%")[0]
    except OSError:
        return None
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            return str(name)
    return None
