"""Multi-head latent attention (MLA), in its absorbed form.

A head's keys and values are linear in a token's latent, which all heads share. So only the latent
is cached: the key up-projection is applied to the queries instead, and the value up-projection to
attention's output.
"""

from collections.abc import Iterator

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.attention import head_columns, head_rows
from paddle_moe.decoder.linear import Linear, Projection, RmsNorm
from paddle_moe.decoder.plan import CacheKind, CacheSpec, LayerCache, StepPlan
from paddle_moe.decoder.spec import LatentAttentionSpec, NormSpec
from paddle_moe.decoder.weights import Matrix, Precision, WeightSource
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.ranks import Ranks


class LatentAttention:
    """This rank's heads of one layer. Every rank computes and caches the whole latent."""

    checkpoint_name = "self_attn"

    def __init__(
        self, spec: LatentAttentionSpec, hidden_size: int, precision: Precision, ranks: Ranks
    ) -> None:
        self.spec, self._heads = spec, ranks.tensor.shard(spec.num_heads)
        heads, latent, nope_dim = self._heads, spec.kv_lora_rank, spec.qk_nope_head_dim
        for_qkv = precision.of("qkv")
        rope_channels = spec.rope.channel_order(spec.rope.dim)

        def down_projection(name: str, outputs: int, rows: np.ndarray | None = None) -> Linear:
            return Linear(hidden_size, [Projection(name, outputs, rows)], for_qkv, bias=spec.bias)

        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(NormSpec(name, spec.norm_epsilon), size, precision.device)

        def query_projection(channels: np.ndarray) -> Linear:
            name = "q_b_proj" if spec.q_lora_rank else "q_proj"
            rows = head_rows(name, spec.num_heads, heads, nope_dim + spec.rope.dim, channels)
            return Linear(spec.q_lora_rank or hidden_size, [rows], for_qkv)

        self.q_down: list[Linear | RmsNorm] = []
        if rank := spec.q_lora_rank:
            self.q_down = [down_projection("q_a_proj", rank), norm("q_a_layernorm", rank)]
        self.q_nope = query_projection(np.arange(nope_dim))
        self.q_rope = query_projection(nope_dim + rope_channels)
        cached = latent + spec.rope.dim
        self.kv_down = down_projection("kv_a_proj_with_mqa", cached, np.arange(latent))
        self.kv_norm = norm("kv_a_layernorm", latent)
        self.k_rope = down_projection("kv_a_proj_with_mqa", cached, latent + rope_channels)
        self.key_up = Matrix((len(heads), latent, nope_dim), for_qkv)
        self.value_up = Matrix((len(heads), spec.v_head_dim, latent), for_qkv)
        self.o_proj = Linear(
            head_columns(spec.num_heads, heads, spec.v_head_dim),
            [Projection("o_proj", hidden_size)],
            precision.of("dense"),
            bias=spec.bias,
            reduced_over=ranks.tensor,
        )
        self.cache = CacheSpec(CacheKind(), [(1, cached)])
        self.floats_per_token = 4 * spec.num_heads * (nope_dim + spec.v_head_dim + latent)

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        queries = *self.q_down, self.q_nope, self.q_rope
        for module in (*queries, self.kv_down, self.kv_norm, self.k_rope, self.o_proj):
            yield from module.sources(prefix)
        spec, name = self.spec, f"{prefix}kv_b_proj.weight"
        rows = np.arange(spec.num_heads * (spec.qk_nope_head_dim + spec.v_head_dim))
        shape, own_rows = (len(rows), spec.kv_lora_rank), rows.reshape(spec.num_heads, -1)
        key_rows, value_rows = np.hsplit(own_rows[self._heads], [spec.qk_nope_head_dim])
        yield WeightSource(name, shape, self.value_up, rows=value_rows.ravel())
        for head, rows in enumerate(key_rows):
            start = head * spec.kv_lora_rank
            yield WeightSource(name, shape, self.key_up, start, rows, transposed=True)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, rope_table: paddle.Tensor, cache: LayerCache
    ) -> paddle.Tensor:
        q = x
        for module in self.q_down:
            q = module(q)
        attended = ops.latent_attention(
            ops.head_linear(self.q_nope(q), self.key_up.value),
            self.q_rope(q),
            self.kv_norm(self.kv_down(x)),
            self.k_rope(x),
            cache[0],
            plan.block_tables[self.cache.kind],
            plan.query_starts,
            plan.lengths,
            rope=rope_table,
            scale=self.spec.scale,
        )
        return self.o_proj(ops.head_linear(attended, self.value_up.value))
