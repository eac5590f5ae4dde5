"""The usual all-to-all, which the benchmarks take as their baseline."""

from paddle_moe import ops
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.exchange import Exchange, LocalExperts


class PerExpertExchange(Exchange):
    """Sends a token once for each of its experts, by making each pair a token with one expert."""

    def __call__(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        tokens, top_k = ids.shape
        pairs = paddle.arange(tokens * top_k, dtype="int32")
        copies = ops.embedding(pairs // top_k, x)
        results = super().__call__(local, copies, weights.reshape([-1, 1]), ids.reshape([-1, 1]))
        return ops.combine(results, paddle.ones_like(weights), pairs.reshape(ids.shape))
