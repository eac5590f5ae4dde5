"""The benchmarks' baseline: the usual all-to-all, which sends a token once for each expert."""

from functools import partial

from paddle_moe import ops
from paddle_moe.layers import MoE
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.differentiable import linear_map
from paddle_moe.parallel.exchange import Exchange, LocalExperts


def _pair_by_pair(
    experts: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
) -> paddle.Tensor:
    """Runs `experts` on each (token, expert) pair as if it were a token with one expert."""
    tokens, top_k = ids.shape
    pairs, ones = paddle.arange(tokens * top_k, dtype="int32"), paddle.ones(ids.shape)
    copy = partial(ops.embedding, pairs // top_k)
    add_up = partial(ops.combine, weights=ones, token_rows=pairs.reshape(ids.shape))
    results = experts(linear_map(x, copy, add_up), weights.reshape([-1, 1]), ids.reshape([-1, 1]))
    return linear_map(results, add_up, copy)


class PerExpertExchange(Exchange):
    def __call__(
        self, local: LocalExperts, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        return _pair_by_pair(partial(super().__call__, local), x, weights, ids)


class PerExpertMoE(MoE):
    def run_experts(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        return _pair_by_pair(super().run_experts, *tensors)
