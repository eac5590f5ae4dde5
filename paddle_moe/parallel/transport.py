"""The interfaces that collectives rest on: a transport for tensors, and a supervisor of ranks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from paddle_moe.ops.native import paddle


class Supervisor(Protocol):
    """The failure detection that collectives rely on. `launch.worker.Worker` implements it."""

    def all_gather_object(self, value: Any) -> list[Any]: ...

    def raise_if_failed(self, wait: float = 0) -> None:
        """Raises RankError if a rank has failed, or fails within `wait` seconds."""

    def run_collective(self, ranks: range, call: Callable[..., object], *arguments: Any) -> None:
        """Runs a collective among `ranks`, and raises RankError if one of them has gone."""


class Communicator(Protocol):
    """The collectives of one group. Tensors are contiguous, and at the transport's `place`."""

    def bind_all_reduce(self, x: paddle.Tensor) -> Callable[[], object]:
        """Returns a function that all-reduces `x` in place. On the CPU, `x` must be float32."""

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None: ...

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        """Sends sent[r] rows to each rank r, and receives received[r] rows from it into `out`."""


class Transport(Protocol):
    """A communication library: MPI, gloo, NCCL or RCCL."""

    name: str
    rank: int
    size: int
    place: paddle.base.core.Place

    def all_gather_object(self, value: Any) -> list[Any]:
        """Gathers a value from every rank. It is used only until the coordinator is connected."""

    def new_communicator(self, groups: Sequence[range], supervisor: Supervisor) -> Communicator:
        """Connects this rank's group. Every rank must call it with the same `groups`."""

    def close(self) -> None: ...
