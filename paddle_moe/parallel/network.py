"""Addresses and ports of this host."""

import os
import socket
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def external_addresses() -> list[str]:
    return [
        address.address
        for addresses in psutil.net_if_addrs().values()
        for address in addresses
        if address.family == socket.AF_INET and not address.address.startswith("127.")
    ]


def confine_to_loopback(port: int) -> None:
    """Restricts a listening socket that a library of this process has bound to every address."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
            # Linux before 5.7 allows this option only to root.
            with socket.socket(fileno=os.dup(connection.fd)) as listener, suppress(PermissionError):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
