"""Finds this host's way to the first host of a job. It sends nothing."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """One address for the name, and the same one wherever it has both kinds."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] is not socket.AF_INET)
    return family, str(address[0])


def interface_towards(host: str, port: int) -> str | None:
    try:
        family, address = resolve(host, port)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))
            own = ipaddress.ip_address(probe.getsockname()[0].partition("%")[0])
            return (
                _ipv4_interface(probe, own.packed)
                if own.version == 4
                else _ipv6_interface(own.packed)
            )
    except OSError:
        return None


def _ipv4_interface(probe: socket.socket, address: bytes) -> str | None:
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError):  # It has no address.
            if (
                fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))[20:24]
                == address
            ):
                return name
    return None


def _ipv6_interface(address: bytes) -> str | None:
    rows = map(str.split, Path("/proc/net/if_inet6").read_text("utf-8").splitlines())
    return next((row[-1] for row in rows if row[0] == address.hex()), None)
