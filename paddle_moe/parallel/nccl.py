"""Connects a group of cards with a communicator of our own, in NCCL or RCCL."""

import os
import re
import threading
import time
from pathlib import Path

import psutil

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library, paddle
from paddle_moe.parallel.transport import Communicator, Supervisor

_POLL_SECONDS = 1
# Behind a firewall or on the wrong network, NCCL can try for ever.
_CONNECT_SECONDS = 180


class UnavailableError(Exception):
    """Some rank could not connect. Every rank raises it."""


def _name() -> str:
    return "RCCL" if paddle.is_compiled_with_rocm() else "NCCL"


def _library_path() -> str:
    """The library that Paddle has loaded or would load, so that a process has only one."""
    if chosen := os.environ.get("PADDLE_MOE_NCCL_LIBRARY"):
        return chosen
    for mapping in psutil.Process().memory_maps():
        if re.search(r"/lib[nr]ccl\.so[.\d]*$", mapping.path):
            return mapping.path
    if _name() == "RCCL":
        return "librccl.so"
    from_pip = Path(paddle.__file__).parent.parent / "nvidia/nccl/lib/libnccl.so.2"
    return str(from_pip) if from_pip.exists() else from_pip.name


def _gather(supervisor: Supervisor, outcome: object) -> list[object]:
    """Returns every rank's outcome, or raises if one of them is an error."""
    outcomes = supervisor.all_gather_object(outcome)
    for rank, each in enumerate(outcomes):
        if isinstance(each, ValueError):
            raise UnavailableError(f"rank {rank} cannot use {_name()}: {each}")
    return outcomes


def connect(own: range, rank: int, device: Device, supervisor: Supervisor) -> Communicator:
    """Every rank must call it, each with its own group."""
    try:
        loaded = library.load_nccl(device.handle, _library_path(), rank == own[0])
    except ValueError as error:
        loaded = error
    unique_id = _gather(supervisor, loaded)[own[0]]
    outcome: int | ValueError | None = None

    def join_group() -> None:
        nonlocal outcome
        try:
            outcome = library.connect_nccl(device.handle, unique_id, own.index(rank), len(own))
        except ValueError as error:
            outcome = error

    # If one rank fails, NCCL can leave the others waiting for ever, so they wait in a thread.
    thread = threading.Thread(target=join_group, name="paddle_moe NCCL", daemon=True)
    thread.start()
    deadline = time.monotonic() + _CONNECT_SECONDS
    while None in _gather(supervisor, outcome):
        thread.join(_POLL_SECONDS)
        if outcome is None and time.monotonic() > deadline:
            outcome = ValueError(f"no connection in {_CONNECT_SECONDS} s; check NCCL_SOCKET_IFNAME")
    assert isinstance(outcome, int)
    return Communicator(outcome, _name(), can_be_captured=True)
