"""MPI, through mpi4py. It is given host memory only."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from paddle_moe.ops.memory import byte_count
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.launch.worker import Worker

try:
    import mpi4py
except ModuleNotFoundError:
    raise ImportError('under mpiexec, install paddle_moe with the "mpi" extra') from None

mpi4py.rc.finalize = False  # it waits for every rank, so it is only for when all have ended well
from mpi4py import MPI  # noqa: E402

_SPIN_SECONDS = 0.1
# Past that, a wait sleeps between polls for this share of the time that it has lasted.
_NAP_SHARE, _LONGEST_NAP_SECONDS = 1e-3, 5e-3


def _memory(x: paddle.Tensor) -> MPI.buffer:
    size = byte_count(x)
    return MPI.buffer.fromaddress(x.data_ptr() if size else 0, size)


class _MpiLink:
    def __init__(self, communicator: MPI.Comm, worker: Worker) -> None:
        self._communicator, self._worker = communicator, worker

    def summing(self, x: paddle.Tensor) -> Callable[[], None]:
        start, message = self._communicator.Iallreduce, (_memory(x), MPI.FLOAT)
        return lambda: self._wait(start(MPI.IN_PLACE, message))

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None:
        self._wait(self._communicator.Iallgather(_memory(x), _memory(out)))

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        row_bytes = rows.shape[1] * rows.element_size()
        messages = [
            (_memory(x), [count * row_bytes for count in counts], MPI.BYTE)
            for x, counts in ((rows, sent), (out, received))
        ]
        self._wait(self._communicator.Ialltoallv(*messages))

    def _wait(self, request: MPI.Request) -> None:
        """MPI's own wait spins without end, and keeps a core from a rank that shares it."""
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._worker.check(min(waited * _NAP_SHARE, _LONGEST_NAP_SECONDS))


class MpiTransport:
    name = "MPI"

    def __init__(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.place = paddle.CPUPlace()

    def all_gather_object(self, value: Any) -> list[Any]:
        return MPI.COMM_WORLD.allgather(value)

    def link(self, groups: Sequence[range], worker: Worker) -> _MpiLink:
        own = next(index for index, group in enumerate(groups) if self.rank in group)
        return _MpiLink(MPI.COMM_WORLD.Split(own, self.rank), worker)

    def close(self) -> None:
        if not MPI.Is_finalized():
            MPI.Finalize()
