"""Collectives among some of the ranks, whatever carries them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from paddle_moe.ops.memory import byte_count
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import run_unrecorded, unrecorded
from paddle_moe.parallel.launch.errors import timeout_seconds
from paddle_moe.parallel.launch.worker import Worker
from paddle_moe.parallel.layout import split
from paddle_moe.parallel.shared import SharedByCopies
from paddle_moe.parallel.transport import Link

# A transport can notice a dead rank before the coordinator has said which it was.
_VERDICT_SECONDS = 2


class Group(SharedByCopies):
    """A rank by itself. Every worker of a group must make the same calls in the same order."""

    def __init__(self, ranks: range = range(1), index: int = 0) -> None:
        self.ranks, self.index, self.size = ranks, index, len(ranks)
        self.bytes_sent = 0
        """To other ranks so far. A sum counts as a ring would send it."""

    def shard(self, count: int, unit: int = 1) -> range:
        """This rank's part of `count` things."""
        return split(count, self.size, unit)[self.index]

    def all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        """The sum over the ranks. It may overwrite `x`."""
        return x

    def gather_columns(self, x: paddle.Tensor, count: int) -> paddle.Tensor:
        """Puts together a last axis of which each rank has its `shard(count)`."""
        return x

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> paddle.Tensor:
        """Sends the next sent[r] rows to each rank r, and gives received[r] rows from each."""
        return rows


class LinkedGroup(Group):
    def __init__(
        self,
        ranks: range,
        worker: Worker,
        link: Link,
        wire: paddle.base.core.Place,
        home: paddle.base.core.Place,
    ) -> None:
        """The link's tensors are at `wire`, and the caller's at `home`."""
        super().__init__(ranks, ranks.index(worker.rank))
        self._worker, self._link, self._wire, self._home = worker, link, wire, home
        self._staged = type(wire) is not type(home)

    def all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        if 0 in x.shape:
            return x
        if self._staged or self._widens(x) or not x.is_contiguous():
            return unrecorded(self._sum_a_copy, x)
        run_unrecorded(self._summing, x)
        return x

    def gather_columns(self, x: paddle.Tensor, count: int) -> paddle.Tensor:
        *leading, own = x.shape
        widths = [len(shard) for shard in split(count, self.size)]
        rows, widest = math.prod(leading), max(widths)
        if rows == 0:
            return paddle.empty([*leading, count], x.dtype, device=self._home)
        part = self._to_wire(x).reshape([rows, own])
        if own < widest:
            padding = paddle.zeros([rows, widest - own], x.dtype, device=self._wire)
            part = paddle.concat([part, padding], 1)
        parts = paddle.empty([self.size * rows, widest], x.dtype, device=self._wire)
        self._run(self._link.all_gather, (self.size - 1) * byte_count(part), part, parts)
        if rows > 1 or min(widths) < widest:
            starts = range(0, self.size * rows, rows)
            pieces = zip(starts, widths, strict=True)
            parts = paddle.concat(
                [parts[at : at + rows, :width] for at, width in pieces if width], 1
            )
        return self._to_home(parts).reshape([*leading, count])

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> paddle.Tensor:
        out = paddle.empty([sum(received), rows.shape[1]], rows.dtype, device=self._wire)
        leaving = (sum(sent) - sent[self.index]) * rows.shape[1] * rows.element_size()
        self._run(self._link.all_to_all, leaving, self._to_wire(rows), sent, out, received)
        return self._to_home(out)

    def _widens(self, x: paddle.Tensor) -> bool:
        """MPI has no 16-bit sum, and gloo's is wrong."""
        return isinstance(self._wire, paddle.CPUPlace) and x.dtype != paddle.float32

    def _summing(self, x: paddle.Tensor) -> Callable[[], None]:
        sent = 2 * byte_count(x) * (self.size - 1) // self.size
        return partial(self._run, self._link.summing(x), sent)

    def _sum_a_copy(self, x: paddle.Tensor) -> paddle.Tensor:
        total = self._to_wire(x.astype("float32") if self._widens(x) else x)
        self._summing(total)()
        return self._to_home(total).astype(x.dtype)

    def _to_wire(self, x: paddle.Tensor) -> paddle.Tensor:
        x = x if x.is_contiguous() else x.contiguous()
        return x._copy_to(self._wire, True) if self._staged else x

    def _to_home(self, x: paddle.Tensor) -> paddle.Tensor:
        return x._copy_to(self._home, True) if self._staged else x

    def _run(self, collective: Callable[..., object], sent: int, *arguments: Any) -> None:
        self.bytes_sent += sent
        self._worker.collective = (self.ranks,)
        try:
            collective(*arguments)
        except Exception as error:
            # gloo gives up after 30 s, which may be before a silent rank has been named.
            self._worker.check(timeout_seconds() if "TIMEOUT" in str(error) else _VERDICT_SECONDS)
            raise
        finally:
            self._worker.collective = None
