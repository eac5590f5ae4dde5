"""Runs a function on every rank, whether the ranks are spawned by us or started by a launcher."""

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

# All executors of a program share its launcher's ranks, which run one call at a time.
_launched_lock = threading.RLock()


class Executor(Protocol):
    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        """Returns every rank's result. A failure or a timeout ends all ranks with RankError."""

    @property
    def failure(self) -> Exception | None: ...

    def release(self, cleanup: Callable[[], None]) -> None:
        """Ends spawned ranks. A launcher's ranks keep running, and call `cleanup` instead."""


def _digest(value: Any) -> bytes:
    data = io.BytesIO()
    pickler = pickle.Pickler(data)
    pickler.fast = True  # turns off memoisation, which makes the bytes depend on object identity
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
            if coordinator and self._context.driven_by_rank_zero:
                return coordinator.call(function, *arguments, timeout=timeout)
            with worker.reporting_errors():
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
        # This must not wait, as the garbage collector may run it in the middle of a call.
        if self._context.coordinator and self._context.driven_by_rank_zero:
            self._context.coordinator.post(cleanup)
        else:
            cleanup()


def create_executor(size: int, device: str | None) -> Executor:
    """Uses the launcher's ranks if there is a launcher, and otherwise spawns `size` ranks."""
    return _LauncherExecutor() if launcher_name() else SpawnExecutor(size, means_gpu(device))
