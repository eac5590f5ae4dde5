"""What ranks on one host share, and what they could leave behind there."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
SHARED_MEMORY = "/dev/shm"


def machine_id() -> str:
    """The same for all processes that share cores and memory."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def network_id() -> tuple[str, int]:
    """The same for all processes that share a loopback interface."""
    return machine_id(), os.stat("/proc/self/ns/net").st_ino


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def outer_addresses() -> list[str]:
    return [
        address.address
        for addresses in psutil.net_if_addrs().values()
        for address in addresses
        if address.family == socket.AF_INET and not address.address.startswith("127.")
    ]


def cores_by_place() -> list[int]:
    """This process's cores, with those of one socket, and the threads of one core, side by side."""

    def place(core: int) -> list[int]:
        folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
        files = [folder / "physical_package_id", folder / "core_id"]
        return [*(int(file.read_text()) for file in files if file.exists()), core]

    return sorted(os.sched_getaffinity(0), key=place)


def unlink_shared_memory(process: int) -> None:
    """MPICH removes its files only when it ends well. What is mapped stays valid without them."""
    with suppress(psutil.Error):
        for mapping in psutil.Process(process).memory_maps():
            if mapping.path.startswith(f"{SHARED_MEMORY}/mpich_"):
                Path(mapping.path).unlink(missing_ok=True)


def confine_to_loopback(port: int) -> None:
    """For a listening socket of this process whose owner gives no choice of address."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
            # Linux before 5.7 reserves this for root.
            with socket.socket(fileno=os.dup(connection.fd)) as listener, suppress(PermissionError):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
