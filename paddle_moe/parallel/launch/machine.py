"""The cores and the shared memory of the machine that a rank runs on."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

SHARED_MEMORY = "/dev/shm"


def machine_id() -> str:
    """Returns a value that is equal for all processes that share cores and memory."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def network_id() -> tuple[str, int]:
    """Returns a value that is equal for all processes that share a loopback interface."""
    return machine_id(), os.stat("/proc/self/ns/net").st_ino


def cores_by_topology() -> list[int]:
    """Returns this process's logical cores, sorted by socket and then by physical core."""

    def position(core: int) -> list[int]:
        folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
        files = [folder / "physical_package_id", folder / "core_id"]
        return [*(int(file.read_text()) for file in files if file.exists()), core]

    return sorted(os.sched_getaffinity(0), key=position)


def unlink_shared_memory(pid: int) -> None:
    """Removes MPICH's files, which it would leak on a crash. Existing mappings stay valid."""
    with suppress(psutil.Error):
        for mapping in psutil.Process(pid).memory_maps():
            if mapping.path.startswith(f"{SHARED_MEMORY}/mpich_"):
                Path(mapping.path).unlink(missing_ok=True)
