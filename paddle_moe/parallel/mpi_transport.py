"""The MPI transport, through mpi4py. It carries tensors in host memory only."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from paddle_moe.ops.memory import byte_count
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.transport import Supervisor

try:
    import mpi4py
except ModuleNotFoundError:
    raise ImportError('under mpiexec, install paddle_moe with the "mpi" extra') from None

mpi4py.rc.finalize = False  # MPI_Finalize waits for every rank, so it would hang after a failure
from mpi4py import MPI  # noqa: E402

_SPIN_SECONDS = 0.1
# After spinning, a wait sleeps between polls for this fraction of the time waited so far.
_SLEEP_FRACTION, _MAX_SLEEP_SECONDS = 1e-3, 5e-3


def _buffer(x: paddle.Tensor) -> MPI.buffer:
    size = byte_count(x)
    return MPI.buffer.fromaddress(x.data_ptr() if size else 0, size)


class _MpiCommunicator:
    def __init__(self, communicator: MPI.Comm, supervisor: Supervisor) -> None:
        self._communicator, self._supervisor = communicator, supervisor

    def bind_all_reduce(self, x: paddle.Tensor) -> Callable[[], None]:
        start, message = self._communicator.Iallreduce, (_buffer(x), MPI.FLOAT)
        return lambda: self._wait(start(MPI.IN_PLACE, message))

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None:
        self._wait(self._communicator.Iallgather(_buffer(x), _buffer(out)))

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        row_bytes = rows.shape[1] * rows.element_size()
        messages = [
            (_buffer(x), [count * row_bytes for count in counts], MPI.BYTE)
            for x, counts in ((rows, sent), (out, received))
        ]
        self._wait(self._communicator.Ialltoallv(*messages))

    def _wait(self, request: MPI.Request) -> None:
        """Polls, because MPI_Wait spins for ever and would starve a rank on the same core."""
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._supervisor.raise_if_failed(min(waited * _SLEEP_FRACTION, _MAX_SLEEP_SECONDS))


class MpiTransport:
    name = "MPI"

    def __init__(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.place = paddle.CPUPlace()

    def all_gather_object(self, value: Any) -> list[Any]:
        return MPI.COMM_WORLD.allgather(value)

    def new_communicator(self, groups: Sequence[range], supervisor: Supervisor) -> _MpiCommunicator:
        own = next(index for index, group in enumerate(groups) if self.rank in group)
        return _MpiCommunicator(MPI.COMM_WORLD.Split(own, self.rank), supervisor)

    def close(self) -> None:
        if not MPI.Is_finalized():
            MPI.Finalize()
