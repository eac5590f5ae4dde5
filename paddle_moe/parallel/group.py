"""Collectives among a group of ranks, over any transport."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from paddle_moe.ops.memory import byte_count
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import run_unrecorded, unrecorded
from paddle_moe.parallel.layout import split
from paddle_moe.parallel.transport import Communicator, Supervisor


class NeverCopied:
    """A base for objects that hold connections, which a layer shares with its deep copies."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "NeverCopied":
        return self


class Group(NeverCopied):
    """A process group, in which every rank must call the same collectives in the same order.

    This base class communicates with nobody, which is right for a group of one rank.
    """

    def __init__(self, ranks: range = range(1), index: int = 0) -> None:
        self.ranks, self.index, self.size = ranks, index, len(ranks)
        self.bytes_sent = 0
        """The bytes sent to other ranks so far. An all-reduce is counted as a ring all-reduce."""

    def shard(self, count: int, unit: int = 1) -> range:
        """Returns this rank's part of an axis of length `count`."""
        return split(count, self.size, unit)[self.index]

    def all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        """Returns the sum of `x` over the ranks. It may overwrite `x`."""
        return x

    def gather_columns(self, x: paddle.Tensor, count: int) -> paddle.Tensor:
        """All-gathers a last axis of length `count`, of which `x` holds `shard(count)`."""
        return x

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> paddle.Tensor:
        """Sends the next sent[r] rows to each rank r, and returns received[r] rows from each."""
        return rows


class ConnectedGroup(Group):
    """A group of several ranks. Tensors that the transport cannot reach are copied to its place."""

    def __init__(
        self,
        ranks: range,
        index: int,
        communicator: Communicator,
        supervisor: Supervisor,
        transport_place: paddle.base.core.Place,
        place: paddle.base.core.Place,
    ) -> None:
        super().__init__(ranks, index)
        self._communicator, self._supervisor = communicator, supervisor
        self._transport_place, self._place = transport_place, place
        self._staged = type(transport_place) is not type(place)

    def all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        if 0 in x.shape:
            return x
        if self._staged or self._needs_float32(x) or not x.is_contiguous():
            return unrecorded(self._all_reduce_a_copy, x)
        run_unrecorded(self._bind_all_reduce, x)
        return x

    def gather_columns(self, x: paddle.Tensor, count: int) -> paddle.Tensor:
        *leading, own = x.shape
        widths = [len(shard) for shard in split(count, self.size)]
        rows, max_width, place = math.prod(leading), max(widths), self._transport_place
        if rows == 0:
            return paddle.empty([*leading, count], x.dtype, device=self._place)
        part = self._stage(x).reshape([rows, own])
        if own < max_width:
            padding = paddle.zeros([rows, max_width - own], x.dtype, device=place)
            part = paddle.concat([part, padding], 1)
        parts = paddle.empty([self.size * rows, max_width], x.dtype, device=place)
        self._run(self._communicator.all_gather, (self.size - 1) * byte_count(part), part, parts)
        if rows > 1 or min(widths) < max_width:
            pieces = zip(range(0, self.size * rows, rows), widths, strict=True)
            parts = paddle.concat(
                [parts[at : at + rows, :width] for at, width in pieces if width], 1
            )
        return self._unstage(parts).reshape([*leading, count])

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> paddle.Tensor:
        out = paddle.empty([sum(received), rows.shape[1]], rows.dtype, device=self._transport_place)
        bytes_sent = (sum(sent) - sent[self.index]) * rows.shape[1] * rows.element_size()
        self._run(self._communicator.all_to_all, bytes_sent, self._stage(rows), sent, out, received)
        return self._unstage(out)

    def _needs_float32(self, x: paddle.Tensor) -> bool:
        # MPI has no 16-bit all-reduce, and gloo's gives wrong results.
        return isinstance(self._transport_place, paddle.CPUPlace) and x.dtype != paddle.float32

    def _bind_all_reduce(self, x: paddle.Tensor) -> Callable[[], None]:
        bytes_sent = 2 * byte_count(x) * (self.size - 1) // self.size
        return partial(self._run, self._communicator.bind_all_reduce(x), bytes_sent)

    def _all_reduce_a_copy(self, x: paddle.Tensor) -> paddle.Tensor:
        copy = self._stage(x.astype("float32") if self._needs_float32(x) else x)
        self._bind_all_reduce(copy)()
        return self._unstage(copy).astype(x.dtype)

    def _stage(self, x: paddle.Tensor) -> paddle.Tensor:
        x = x if x.is_contiguous() else x.contiguous()
        return x._copy_to(self._transport_place, True) if self._staged else x

    def _unstage(self, x: paddle.Tensor) -> paddle.Tensor:
        return x._copy_to(self._place, True) if self._staged else x

    def _run(self, collective: Callable[..., object], bytes_sent: int, *arguments: Any) -> None:
        self.bytes_sent += bytes_sent
        self._supervisor.run_collective(self.ranks, collective, *arguments)
