"""Takes tokens to the ranks of their experts, and brings back the results."""

from collections.abc import Callable
from functools import partial

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import unrecorded
from paddle_moe.parallel.ranks import Ranks

# (x, weights, expert_ids) to the weighted sum over the experts that are on this rank.
LocalExperts = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]


class Exchange:
    """A token crosses to a rank once, however many of its experts are there, with its weights and
    expert ids. It is expanded and summed there, and comes back as one vector."""

    def __init__(self, ranks: Ranks, experts: int, device: Device) -> None:
        """Tokens travel only between replicas: within one, every rank has them already."""
        self._group = group = ranks.data
        self._device = device
        held = [ranks.layout.experts(rank, experts) for rank in group.ranks]
        self._ranges = device.tensor(np.array([(own.start, own.stop) for own in held], np.int32))
        self.expert_map: paddle.Tensor | None = None
        """For `ops.fused_moe` on this rank's experts."""
        if len(own := held[group.index]) < experts:
            places = [own.index(expert) if expert in own else -1 for expert in range(experts)]
            self.expert_map = device.tensor(np.array(places, np.int32))
        self._rank_map = device.tensor(np.array([*range(group.size), -1], np.int32))

    def __call__(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        """The sum of `local` over one rank of each replica. It may overwrite `x`."""
        if self._group.size == 1:
            return local(x, weights, ids)
        return unrecorded(partial(self._exchange, local), x, weights, ids)

    def serve_others(self, local: LocalExperts, like: paddle.Tensor, top_k: int) -> None:
        """For a rank that has no tokens, which the others count on all the same.

        No op gets an empty tensor, as Paddle may not keep the place of one.
        """
        if self._group.size > 1:
            rows = paddle.empty([0, like.shape[1]], like.dtype, device=self._device.place)
            routing = paddle.empty([0, 2 * top_k], "float32", device=self._device.place)
            self._round_trip(local, rows, routing, [0] * self._group.size)

    def _exchange(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        size = self._group.size
        plan = ops.dispatch(ops.token_ranks(ids, self._ranges), size, self._rank_map)
        sent = np.diff(plan.offsets.numpy()).tolist()
        if not any(sent):  # their experts are with the ranks at other places in the replicas
            self.serve_others(local, x, ids.shape[1])
            return paddle.zeros_like(x)
        row_tokens = plan.row_tokens[: sum(sent)]
        rows = ops.embedding(row_tokens, x, dtype=x.dtype.name.lower())
        # Ids are exact in float32, and so travel in one message with the weights.
        routing = ops.embedding(row_tokens, paddle.concat([weights, ids.astype("float32")], 1))
        results = self._round_trip(local, rows, routing, sent)
        ones = paddle.ones([x.shape[0], size], "float32", device=self._device.place)
        return ops.combine(results, ones, plan.token_rows)

    def _round_trip(
        self, local: LocalExperts, rows: paddle.Tensor, routing: paddle.Tensor, sent: list[int]
    ) -> paddle.Tensor:
        group, one_each = self._group, [1] * self._group.size
        counts = self._device.tensor(np.array(sent, np.int32)[:, None])
        received = group.all_to_all(counts, one_each, one_each).numpy().ravel().tolist()
        rows, routing = (group.all_to_all(part, sent, received) for part in (rows, routing))
        if any(received):
            weights, ids = paddle.split(routing, 2, axis=1)
            rows = local(rows, weights, ids.astype("int32"))
        return group.all_to_all(rows, received, sent)
