"""What carries tensors between ranks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from paddle_moe.ops.native import paddle
from paddle_moe.parallel.launch.worker import Worker


class Link(Protocol):
    """Collectives among some ranks, on contiguous tensors that are at the transport's `place`."""

    def summing(self, x: paddle.Tensor) -> Callable[[], object]:
        """A function that sums `x` in place, at each call. On the CPU, `x` is float32."""

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None: ...

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        """`sent` and `received` count the rows for, and from, each rank."""


class Transport(Protocol):
    name: str
    rank: int
    size: int
    place: paddle.base.core.Place

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's value, for as long as there is no coordinator to do that."""

    def link(self, groups: Sequence[range], worker: Worker) -> Link:
        """Among the ranks of this one's group. Every rank must call it with the same groups."""

    def close(self) -> None: ...
