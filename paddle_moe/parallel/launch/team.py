"""Runs a function on every rank, however the ranks came to be."""

import hashlib
import io
import pickle
import threading
from collections.abc import Callable
from typing import Any, Protocol

from paddle_moe.ops.device import means_gpu
from paddle_moe.parallel import world
from paddle_moe.parallel.launch.launcher import launcher
from paddle_moe.parallel.launch.started import StartedRanks

# A launcher's ranks serve every team of the program, one call at a time.
_launched_lock = threading.RLock()


class Team(Protocol):
    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        """Every rank's result. If a rank fails or is late, all end, and it raises RankError."""

    @property
    def failure(self) -> Exception | None: ...

    def release(self, tidy: Callable[[], None]) -> None:
        """Ends ranks that were started for this team. Ranks that stay run `tidy`."""


def _digest(value: Any) -> bytes:
    data = io.BytesIO()
    pickler = pickle.Pickler(data)
    pickler.fast = True  # or equal values would differ by which of their parts are one object
    pickler.dump(value)
    return hashlib.sha256(data.getbuffer()).digest()


class _LaunchedRanks:
    def __init__(self) -> None:
        self._world = world.enter()

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        hub, member = self._world.hub, self._world.member
        with _launched_lock:
            if hub and self._world.is_led:
                return hub.call(function, *arguments, timeout=timeout)
            with member.reporting():
                if len(set(member.share(_digest(arguments)))) > 1:
                    raise RuntimeError(
                        "the ranks made different calls; under a launcher, each must make "
                        "the same calls with the same arguments, in the same order"
                    )
                return member.share(function(*arguments))

    @property
    def failure(self) -> Exception | None:
        return self._world.member.failure

    def release(self, tidy: Callable[[], None]) -> None:
        # Nothing is waited for: the garbage collector may call this in the middle of a call.
        if self._world.hub and self._world.is_led:
            self._world.hub.post(tidy)
        else:
            tidy()


def gather_team(size: int, device: str | None) -> Team:
    """The launcher's ranks if there is one, and else `size` new ones."""
    return _LaunchedRanks() if launcher()[0] else StartedRanks(size, means_gpu(device))
