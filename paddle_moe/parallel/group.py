"""Collectives among a group of ranks, over any transport."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddle_moe.ops.device import Device
from paddle_moe.ops.memory import byte_count
from paddle_moe.ops.native import library, paddle
from paddle_moe.parallel.layout import split
from paddle_moe.parallel.transport import Communicator

_SUMMED_TYPES = paddle.float32, paddle.float16, paddle.bfloat16


class NeverCopied:
    """A base for objects that hold connections, which a layer shares with its deep copies."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "NeverCopied":
        return self


class Group(NeverCopied):
    """A process group, in which every rank must call the same collectives in the same order.

    This base class communicates with nobody, which is right for a group of one rank. A `Recording`
    can hold every collective but `all_to_all` and `share`.
    """

    communicator = Communicator(-1, "nothing", can_be_captured=True)

    def __init__(self, ranks: range = range(1), index: int = 0) -> None:
        self.ranks, self.index, self.size = ranks, index, len(ranks)
        self.bytes_sent = 0
        """The bytes sent to other ranks so far, not counting replays. An all-reduce is a ring's."""

    def shard(self, count: int, unit: int = 1) -> range:
        """Returns this rank's part of an axis of length `count`."""
        return split(count, self.size, unit)[self.index]

    def all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        """Returns the sum of `x` over the ranks."""
        return x

    def reduce_scatter(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Returns this rank's equal part of the rows of the sum over the ranks."""
        return rows

    def all_gather(self, *tensors: paddle.Tensor) -> list[paddle.Tensor]:
        """Joins the ranks' equal numbers of rows, for up to three tensors in one message."""
        return list(tensors)

    def gather_columns(self, x: paddle.Tensor, count: int) -> paddle.Tensor:
        """All-gathers a last axis of length `count`, of which `x` holds `shard(count)`."""
        return x

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> paddle.Tensor:
        """Sends the next sent[r] rows to each rank r, and returns received[r] rows from each."""
        return rows

    def share(self, values: list[int]) -> list[list[int]]:
        """Returns each rank's `values`, without waiting for a GPU. All groups must call it."""
        return [values]

    def on_all_ranks(self, holds: bool) -> bool:
        return holds


class ConnectedGroup(Group):
    """A group of several ranks, whose tensors are on `device`."""

    def __init__(
        self,
        ranks: range,
        index: int,
        device: Device,
        communicator: Communicator,
        share: Callable[[list[int]], list[list[int]]],
        collective_counts: Counter[range],
    ) -> None:
        super().__init__(ranks, index)
        self.communicator, self._device, self._share = communicator, device, share
        self._collective_counts = collective_counts

    def all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        if 0 in x.shape:
            return x
        if x.dtype not in _SUMMED_TYPES:
            return self.all_reduce(x.astype("float32")).astype(x.dtype)
        if not x.place._equals(self._device.handle.place):  # as a sum of no elements may be
            x = x._copy_to(self._device.place, True)
        return self._run("all_reduce", 2 * byte_count(x) * (self.size - 1) // self.size, x)[0]

    def reduce_scatter(self, rows: paddle.Tensor) -> paddle.Tensor:
        return self._run("reduce_scatter", byte_count(rows) * (self.size - 1) // self.size, rows)[0]

    def all_gather(self, *tensors: paddle.Tensor) -> list[paddle.Tensor]:
        bytes_sent, absent = (self.size - 1) * sum(map(byte_count, tensors)), 3 - len(tensors)
        return self._run("all_gather", bytes_sent, *tensors, *[None] * absent)

    def gather_columns(self, x: paddle.Tensor, count: int) -> paddle.Tensor:
        if 0 in x.shape[:-1]:
            return paddle.empty([*x.shape[:-1], count], x.dtype, device=self._device.place)
        return self._run("gather_columns", (self.size - 1) * byte_count(x), x, count)[0]

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> paddle.Tensor:
        bytes_sent = (sum(sent) - sent[self.index]) * rows.shape[1] * rows.element_size()
        counts = (" ".join(map(str, each)) for each in (sent, received))
        return self._run("all_to_all", bytes_sent, self._device.handle, rows, *counts)[0]

    def share(self, values: list[int]) -> list[list[int]]:
        return self._share(values)

    def on_all_ranks(self, holds: bool) -> bool:
        exceptions = self.all_reduce(self._device.tensor(np.array([not holds], np.float32)))
        return not exceptions.item()

    def _run(self, op: str, bytes_sent: int, *arguments: Any) -> list[paddle.Tensor]:
        self.bytes_sent += bytes_sent
        self._collective_counts[self.ranks] += 1  # first, as even a launch can wait for the others
        try:
            return getattr(library, op)(*arguments, self.communicator.number)
        except (TypeError, ValueError):
            self._collective_counts[self.ranks] -= 1
            raise
