"""Runs a function on every rank, however the ranks came to be."""

import hashlib
import io
import pickle
import threading
from collections.abc import Callable
from typing import Any, Protocol

from paddle_moe.ops.device import means_gpu
from paddle_moe.parallel.launch.context import get_context
from paddle_moe.parallel.launch.launcher import launcher_name
from paddle_moe.parallel.launch.spawn import SpawnExecutor

# A launcher's ranks serve every executor of the program, one call at a time.
_launched_lock = threading.RLock()


class Executor(Protocol):
    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        """Every rank's result. If a rank fails or is late, all end, and it raises RankError."""

    @property
    def failure(self) -> Exception | None: ...

    def release(self, cleanup: Callable[[], None]) -> None:
        """Ends ranks that were started for this executor. Ranks that stay run `cleanup`."""


def _digest(value: Any) -> bytes:
    data = io.BytesIO()
    pickler = pickle.Pickler(data)
    pickler.fast = True  # or equal values would differ by which of their parts are one object
    pickler.dump(value)
    return hashlib.sha256(data.getbuffer()).digest()


class _LauncherExecutor:
    def __init__(self) -> None:
        self._context = get_context()

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        coordinator, worker = self._context.coordinator, self._context.worker
        with _launched_lock:
            if coordinator and self._context.is_led:
                return coordinator.call(function, *arguments, timeout=timeout)
            with worker.reporting():
                if len(set(worker.all_gather_object(_digest(arguments)))) > 1:
                    raise RuntimeError(
                        "the ranks made different calls; under a launcher, each must make "
                        "the same calls with the same arguments, in the same order"
                    )
                return worker.all_gather_object(function(*arguments))

    @property
    def failure(self) -> Exception | None:
        return self._context.worker.failure

    def release(self, cleanup: Callable[[], None]) -> None:
        # Nothing is waited for: the garbage collector may call this in the middle of a call.
        if self._context.coordinator and self._context.is_led:
            self._context.coordinator.post(cleanup)
        else:
            cleanup()


def create_executor(size: int, device: str | None) -> Executor:
    """The launcher's ranks if there is one, and else `size` new ones."""
    return _LauncherExecutor() if launcher_name() else SpawnExecutor(size, means_gpu(device))
