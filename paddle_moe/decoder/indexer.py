"""The indexer of DeepSeek's sparse attention, which selects the keys that each query attends to."""

from collections.abc import Iterator
from dataclasses import replace

from paddle_moe import ops
from paddle_moe.decoder.attention import head_rows
from paddle_moe.decoder.linear import Linear, Projection, concatenated
from paddle_moe.decoder.plan import CacheKind, StepPlan
from paddle_moe.decoder.spec import LatentAttentionSpec
from paddle_moe.decoder.weights import Precision, Vector, WeightSource
from paddle_moe.ops.native import paddle


class Indexer:
    """Every rank has all of it, so all select the same keys without a collective.

    The published scores also have two positive constant factors, which cannot change their order.
    """

    def __init__(self, spec: LatentAttentionSpec, hidden_size: int, precision: Precision) -> None:
        assert spec.indexer and spec.index_topk and spec.q_lora_rank
        heads, head_dim, self._top_k = (
            spec.indexer.num_heads,
            spec.indexer.head_dim,
            spec.index_topk,
        )
        rope = replace(spec.rope, interleaved=spec.indexer.interleaved_rope)
        channels = rope.channel_order(head_dim)
        # As in a router, an error here changes a choice, and these matrices are small.
        precise = precision.at_least_8_bits()
        queries = head_rows("wq_b", heads, range(heads), head_dim, channels)
        self.q = Linear(spec.q_lora_rank, [queries], precise)
        self.k = Linear(hidden_size, [Projection("wk", head_dim, channels)], precise)
        self.weights = Linear(hidden_size, [Projection("weights_proj", heads)], precision.exact())
        self._norm = Projection("k_norm", head_dim, channels)
        self.norm_weight = Vector(head_dim, precision.device)
        self.norm_bias = Vector(head_dim, precision.device)
        self.cache_shape = (1, head_dim)
        self.floats_per_token = 3 * heads * head_dim

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        for module in (self.q, self.k, self.weights):
            yield from module.sources(prefix)
        yield from concatenated(prefix, [self._norm], ".weight", self.norm_weight)
        yield from concatenated(prefix, [self._norm], ".bias", self.norm_bias)

    def __call__(
        self,
        x: paddle.Tensor,
        q_down: paddle.Tensor,
        plan: StepPlan,
        rope_table: paddle.Tensor,
        cache: paddle.Tensor,
    ) -> paddle.Tensor:
        return ops.select_keys(
            self.q(q_down),
            ops.layer_norm(self.k(x), self.norm_weight.value, self.norm_bias.value),
            self.weights(x, float32_output=True),
            cache,
            plan.block_tables[CacheKind()],
            plan.query_starts,
            plan.lengths,
            self._top_k,
            rope=rope_table,
        )
