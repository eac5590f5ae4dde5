"""Connects the ranks of one host through memory that they all map."""

import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress

from paddle_moe.ops.native import library
from paddle_moe.parallel.transport import Communicator, Supervisor, wait_until


def _map(path: str, name: str, size: int) -> mmap.mmap | None:
    with suppress(OSError):
        # In another container, the same process id may be some other process's.
        if name in os.readlink(path):
            with open(path, "r+b") as file:
                return mmap.mmap(file.fileno(), size)
    return None


def connect(own: range, rank: int, supervisor: Supervisor) -> Communicator | None:
    """Every rank must call it. All get None if any cannot map the memory of its group, `own`.

    The memory has no name in a file system, so it needs no room in /dev/shm and cannot be leaked.
    """
    size, address = library.shared_memory_bytes(len(own)), None
    with ExitStack() as files:
        if rank == own[0]:
            with suppress(OSError, AttributeError):  # some builds of Python have no memfd_create
                name = f"paddle_moe_{secrets.token_hex(16)}"
                file = files.enter_context(open(os.memfd_create(name), "r+b"))
                file.truncate(size)
                address = f"/proc/{os.getpid()}/fd/{file.fileno()}", name
        address = supervisor.all_gather_object(address)[own[0]]
        memory = _map(address[0], address[1], size) if address else None
        if not all(supervisor.all_gather_object(memory is not None)):
            return None

    def sleep_until(is_ready: Callable[[], bool]) -> None:
        supervisor.run_collective(own, wait_until, supervisor, is_ready, 0)

    number = library.connect_shared_memory(memory, own.index(rank), len(own), sleep_until)
    return Communicator(number, "shared memory")
