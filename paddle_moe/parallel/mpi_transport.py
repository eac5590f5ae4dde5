"""The MPI transport, through mpi4py. It carries tensors in host memory only."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_moe.parallel.transport import Supervisor, wait_until

try:
    import mpi4py
except ModuleNotFoundError:
    raise ImportError('under mpiexec, install paddle_moe with the "mpi" extra') from None

mpi4py.rc.finalize = False  # MPI_Finalize waits for every rank, so it would hang after a failure
from mpi4py import MPI  # noqa: E402

_SPIN_SECONDS = 0.1


class _MpiLink:
    def __init__(self, communicator: MPI.Comm, supervisor: Supervisor) -> None:
        self._communicator, self._supervisor = communicator, supervisor

    def all_reduce(self, floats: np.ndarray) -> None:
        self._wait(self._communicator.Iallreduce(MPI.IN_PLACE, floats))

    def all_gather(self, data: np.ndarray, out: np.ndarray) -> None:
        self._wait(self._communicator.Iallgather(data, out))

    def all_to_all(
        self, data: np.ndarray, sent: Sequence[int], out: np.ndarray, received: Sequence[int]
    ) -> None:
        self._wait(self._communicator.Ialltoallv((data, sent, MPI.BYTE), (out, received, MPI.BYTE)))

    def _wait(self, request: MPI.Request) -> None:
        wait_until(self._supervisor, request.Test, _SPIN_SECONDS)  # MPI_Wait spins for ever


class MpiTransport:
    name = "MPI"

    def __init__(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

    def all_gather_object(self, value: Any) -> list[Any]:
        return MPI.COMM_WORLD.allgather(value)

    def new_link(self, groups: Sequence[range], supervisor: Supervisor) -> _MpiLink:
        own = next(index for index, group in enumerate(groups) if self.rank in group)
        return _MpiLink(MPI.COMM_WORLD.Split(own, self.rank), supervisor)

    def close(self) -> None:
        if not MPI.Is_finalized():
            MPI.Finalize()
