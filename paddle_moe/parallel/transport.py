"""The interfaces that collectives rest on: a transport for tensors, and a supervisor of ranks."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

# After spinning, a wait sleeps between polls for this fraction of the time waited so far.
_SLEEP_FRACTION, _MAX_SLEEP_SECONDS = 1e-3, 5e-3


class Communicator(NamedTuple):
    """A group's connection in the native library, through which its collectives are launched."""

    number: int
    name: str
    can_be_captured: bool = False
    """Whether a GPU's graph can hold its collectives."""


class Supervisor(Protocol):
    """The failure detection that collectives rely on. `launch.worker.Worker` implements it."""

    collective_counts: Counter[range]
    """The collectives that this rank has started in each of its groups, not counting replays."""

    def all_gather_object(self, value: Any) -> list[Any]: ...

    def raise_if_failed(self, wait: float = 0) -> None:
        """Raises RankError if a rank has failed, or fails within `wait` seconds."""

    def run_collective(self, ranks: range, call: Callable[..., object], *arguments: Any) -> None:
        """Runs a collective among `ranks`, and raises RankError if one of them has gone."""


def wait_until(supervisor: Supervisor, is_ready: Callable[[], bool], spin_seconds: float) -> None:
    """Polls, so as to notice a failed rank, and not to starve a rank on the same core."""
    start = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - start
        if waited < spin_seconds:
            os.sched_yield()
        else:
            supervisor.raise_if_failed(min(waited * _SLEEP_FRACTION, _MAX_SLEEP_SECONDS))


class Link(Protocol):
    """One group's collectives in a transport, on flat arrays in host memory."""

    def all_reduce(self, floats: np.ndarray) -> None:
        """Sums float32 values in place."""

    def all_gather(self, data: np.ndarray, out: np.ndarray) -> None: ...

    def all_to_all(
        self, data: np.ndarray, sent: Sequence[int], out: np.ndarray, received: Sequence[int]
    ) -> None:
        """Sends sent[r] bytes to each rank r, and receives received[r] from it into `out`."""


class Transport(Protocol):
    """The library that the ranks were started with: MPI, or Paddle's gloo."""

    name: str
    rank: int
    size: int

    def all_gather_object(self, value: Any) -> list[Any]:
        """Gathers a value from every rank. It is used only until the coordinator is connected."""

    def new_link(self, groups: Sequence[range], supervisor: Supervisor) -> Link:
        """Connects this rank's group. Every rank must call it with the same `groups`."""

    def close(self) -> None: ...
