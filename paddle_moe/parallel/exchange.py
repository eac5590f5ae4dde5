"""Takes tokens to the ranks of their experts, and brings back the results."""

from collections.abc import Callable
from functools import partial

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import unrecorded
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.ranks import Ranks
from paddle_moe.parallel.shared import SharedByCopies

# (x, weights, expert_ids) to the weighted sum over the experts that are on this rank.
LocalExperts = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]


class Exchange(SharedByCopies):
    """A token crosses to a rank once, however many of its experts are there, with its weights and
    expert ids. It is expanded and summed there, and comes back as one vector."""

    def __init__(self, ranks: Ranks, experts: int, device: Device) -> None:
        """Tokens travel only between replicas: within one, every rank has them already."""
        self.group = group = ranks.data
        self._device = device
        held = [ranks.layout.experts(rank, experts) for rank in group.ranks]
        ranges = [(own.start, own.stop) for own in held]
        if held[-1].stop < experts:  # an empty range tells token_ranks of the other groups' experts
            ranges.append((experts, experts))
        self._ranges = device.tensor(np.array(ranges, np.int32))
        self.expert_map: paddle.Tensor | None = None
        """For `ops.fused_moe` on this rank's experts."""
        if len(own := held[group.index]) < experts:
            places = [own.index(expert) if expert in own else -1 for expert in range(experts)]
            self.expert_map = device.tensor(np.array(places, np.int32))
        self._rank_map = device.tensor(np.array([*range(group.size), -1, -1], np.int32))

    def __call__(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        """The sum of `local` over one rank of each replica. It may overwrite `x`.

        A rank that has no tokens must call it too, as the others count on its experts.
        """
        if self.group.size == 1:
            return local(x, weights, ids)
        return unrecorded(partial(self._there_and_back, local), x, weights, ids)

    def plan(self, ids: paddle.Tensor) -> "Trip":
        size = self.group.size
        if ids.shape[0] == 0:
            return Trip(self.group, self._device, None, [0] * size)
        maps = ops.dispatch(ops.token_ranks(ids, self._ranges), size, self._rank_map)
        return Trip(self.group, self._device, maps, np.diff(maps.offsets.numpy()).tolist())

    def _there_and_back(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        trip = self.plan(ids)
        rows, routing = trip.there(x), trip.routing_there(weights, ids)
        return trip.back(local(rows, *routing) if trip.arrivals else rows)


class Trip:
    """One batch's way to the ranks and back. Each direction is the other's backward pass.

    No op gets an empty tensor, as Paddle may not keep the place of one.
    """

    def __init__(
        self, group: Group, device: Device, maps: ops.Dispatch | None, sent: list[int]
    ) -> None:
        self._group, self._place, self._sent = group, device.place, sent
        self._tokens = maps.token_rows.shape[0] if maps else 0
        self._maps = maps if any(sent) else None
        counts, one_each = device.tensor(np.array(sent, np.int32)[:, None]), [1] * group.size
        self._received = group.all_to_all(counts, one_each, one_each).numpy().ravel().tolist()
        self.arrivals: int = sum(self._received)

    def there(self, x: paddle.Tensor) -> paddle.Tensor:
        """From a row for each token to the rows that arrive here."""
        if self._maps:
            row_tokens = self._maps.row_tokens[: sum(self._sent)]
            rows = ops.embedding(row_tokens, x, dtype=x.dtype.name.lower())
        else:
            rows = paddle.empty([0, x.shape[1]], x.dtype, device=self._place)
        return self._group.all_to_all(rows, self._sent, self._received)

    def routing_there(
        self, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Ids are exact in float32, and so travel in one message with the weights."""
        both = paddle.empty([0, 2 * ids.shape[1]], "float32", device=self._place)
        both = self.there(
            paddle.concat([weights, ids.astype("float32")], 1) if self._maps else both
        )
        if not self.arrivals:
            return weights, ids
        weights, ids = paddle.split(both, 2, axis=1)
        return weights, ids.astype("int32")

    def back(self, rows: paddle.Tensor) -> paddle.Tensor:
        """From the rows that arrived here to each token's sum."""
        results = self._group.all_to_all(rows, self._received, self._sent)
        if not self._maps:  # any tokens' experts are with the ranks at other places in the replicas
            return paddle.zeros([self._tokens, rows.shape[1]], rows.dtype, device=self._place)
        ones = paddle.ones(self._maps.token_rows.shape, "float32", device=self._place)
        return ops.combine(results, ones, self._maps.token_rows)
