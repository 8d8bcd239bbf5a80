"""This host's addresses and interfaces, and its way to the first host. It sends nothing."""

from __future__ import annotations

import functools
import ipaddress
import re
import socket
from pathlib import Path


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """One address for the name, and the same one wherever it has both kinds."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] is not socket.AF_INET)
    return family, str(address[0])


resolve_once = functools.cache(resolve)
"""A new name may come and go until all of a cluster's name servers know it."""


def means_loopback(host: str) -> bool:
    """Whether it does so on every host. A host's own name may do so on that host alone."""
    return bool(re.fullmatch(r"localhost(\..*)?|127\.[\d.]+|::1", host))


def can_serve_at(host: str) -> bool:
    """Whether a listener at the address that the name has here gets those who use the name."""
    family, address = resolve_once(host)
    parsed = ipaddress.ip_address(address)
    if parsed.is_loopback or parsed.is_unspecified:
        return means_loopback(host)
    with socket.socket(family) as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True


def interface_towards(host: str, port: int) -> str | None:
    try:
        family, address = resolve_once(host)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))
            return interface_with(probe.getsockname()[0])
    except OSError:
        return None


def interface_with(address: str) -> str | None:
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address.partition("%")[0] for each in addresses):
            return str(name)
    return None


def main_interface() -> str | None:
    """That of the default route, or else of the widest one."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    return min(routes, key=lambda route: int(route[7], 16).bit_count())[0] if routes else None
