"""Expert parallelism: dispatches tokens to the ranks of their experts, and combines the results."""

from collections.abc import Callable

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library, paddle
from paddle_moe.parallel.group import Group, NeverCopied
from paddle_moe.parallel.ranks import Ranks

# Maps (x, weights, expert_ids) to the weighted sum over the experts that this rank holds.
LocalExperts = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]


class Exchange(NeverCopied):
    """The all-to-all around a MoE layer's experts, within the data-parallel group.

    A token is sent to a rank once, with its routing weights and expert ids, however many of its
    experts that rank holds. The rank sums those experts' outputs, and returns one vector.
    """

    def __init__(self, ranks: Ranks, num_experts: int, device: Device) -> None:
        self.group = group = ranks.data
        self._device, self._num_experts = device, num_experts
        experts_by_rank = [ranks.layout.experts(rank, num_experts) for rank in group.ranks]
        ranges = [(experts.start, experts.stop) for experts in experts_by_rank]
        if ranges[-1][1] < num_experts:
            # token_ranks takes the number of experts from the last range, so an empty one is added.
            ranges.append((num_experts, num_experts))
        self._ranges = device.tensor(np.array(ranges, np.int32))
        self.expert_map: paddle.Tensor | None = None
        """Each expert's local index, or -1 if it is not on this rank. None if all are local."""
        # In a group of several ranks, one more expert takes the padding, and is on none of them.
        mapped = num_experts + (group.size > 1)
        if len(local := experts_by_rank[group.index]) < mapped:
            indices = [local.index(each) if each in local else -1 for each in range(mapped)]
            self.expert_map = device.tensor(np.array(indices, np.int32))
        self._rank_map = device.tensor(np.array([*range(group.size), -1, -1], np.int32))

    def __call__(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        """Returns each token's sum of `local` over the group's ranks.

        A rank that has no tokens must call it too, as the other ranks need its experts.
        """
        if self.group.size == 1:
            return local(x, weights, ids)
        plan = self.plan(ids)
        rows, routing = plan.dispatch(x), plan.dispatch_routing(weights, ids)
        return plan.combine(local(rows, *routing) if plan.num_received else rows)

    def padded(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        """The same for ranks that have equally many tokens. It can be recorded.

        No size may depend on the routing, so every rank gets every token. That sends no more than
        an all-to-all with room for the worst case would, and needs no counts.
        """
        return self.group.reduce_scatter(local(*self.group.all_gather(x, weights, ids)))

    def drop_padding(self, ids: paddle.Tensor, real_tokens: paddle.Tensor) -> paddle.Tensor:
        """Routes the tokens after the first `real_tokens` to the expert that no rank holds."""
        return library.drop_padding(ids, real_tokens, self._num_experts)[0]

    def plan(self, ids: paddle.Tensor) -> "DispatchPlan":
        size, maps = self.group.size, None
        if ids.shape[0]:
            maps = ops.dispatch(ops.token_ranks(ids, self._ranges), size, self._rank_map)
        return DispatchPlan(self.group, self._device, maps)


class DispatchPlan:
    """Which tokens of one batch go to which rank. Dispatch and combine are each other's backward.

    The methods avoid passing an empty tensor to an op, as Paddle may lose such a tensor's place.
    """

    def __init__(self, group: Group, device: Device, maps: ops.Dispatch | None) -> None:
        self._group, self._place = group, device.place
        offsets = maps.offsets if maps else device.tensor(np.zeros(group.size + 1, np.int32))
        # Gathering the offsets first gives the counts in both directions with one wait.
        counts = np.diff(group.all_gather(offsets)[0].numpy().reshape(group.size, -1))
        self._sent, self._received = counts[group.index].tolist(), counts[:, group.index].tolist()
        self._num_tokens = maps.token_rows.shape[0] if maps else 0
        self._maps = maps if any(self._sent) else None
        self.num_received: int = sum(self._received)

    def dispatch(self, x: paddle.Tensor) -> paddle.Tensor:
        """Sends each token's row of `x` to its ranks, and returns the rows that this rank gets."""
        if self._maps:
            row_tokens = self._maps.row_tokens[: sum(self._sent)]
            rows = ops.embedding(row_tokens, x, dtype=x.dtype.name.lower())
        else:
            rows = paddle.empty([0, x.shape[1]], x.dtype, device=self._place)
        return self._group.all_to_all(rows, self._sent, self._received)

    def dispatch_routing(
        self, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Dispatches routing weights and expert ids in one message, as ids are exact in float32."""
        if self._maps:
            both = self.dispatch(paddle.concat([weights, ids.astype("float32")], 1))
        else:
            both = self.dispatch(paddle.empty([0, 2 * ids.shape[1]], "float32", device=self._place))
        if not self.num_received:
            return weights, ids
        weights, ids = paddle.split(both, 2, axis=1)
        return weights, ids.astype("int32")

    def combine(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Sends each received row back to its rank, and returns the sum for each local token."""
        results = self._group.all_to_all(rows, self._received, self._sent)
        if not self._maps:  # there are no tokens, or other data-parallel groups hold their experts
            return paddle.zeros([self._num_tokens, rows.shape[1]], rows.dtype, device=self._place)
        ones = paddle.ones(self._maps.token_rows.shape, "float32", device=self._place)
        return ops.combine(results, ones, self._maps.token_rows)
