"""Multi-head and grouped-query attention over the paged cache."""

from collections.abc import Iterator

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.linear import ColumnShard, Linear, Projection
from paddle_moe.decoder.plan import CacheKind, CacheSpec, LayerCache, StepPlan
from paddle_moe.decoder.spec import AttentionSpec
from paddle_moe.decoder.weights import Precision, Vector, WeightSource
from paddle_moe.ops.native import library, paddle
from paddle_moe.parallel.layout import split_heads
from paddle_moe.parallel.ranks import Ranks


def head_rows(
    name: str, num_heads: int, heads: range, head_dim: int, channels: np.ndarray
) -> Projection:
    """Selects the rows of a projection that compute `channels` of each of `heads`."""
    rows = np.array(heads)[:, None] * head_dim + channels
    return Projection(name, num_heads * head_dim, rows.ravel())


def head_columns(num_heads: int, heads: range, head_dim: int) -> ColumnShard:
    """Selects the columns of the output projection that read `heads`."""
    return ColumnShard(num_heads * head_dim, range(heads.start * head_dim, heads.stop * head_dim))


class Attention:
    """This rank's heads of one layer."""

    checkpoint_name = "self_attn"

    def __init__(
        self, spec: AttentionSpec, hidden_size: int, precision: Precision, ranks: Ranks
    ) -> None:
        self.spec, self._group, head_dim = spec, ranks.tensor, spec.head_dim
        shards = split_heads(spec.num_heads, spec.num_kv_heads, self._group.size)
        heads, kv_heads = shards[self._group.index]
        channels = spec.rope.channel_order(head_dim) if spec.rope else np.arange(head_dim)
        q_rows = (1 + spec.output_gate) * head_dim
        q = head_rows("q_proj", spec.num_heads, heads, q_rows, channels)
        orders = zip(spec.kv_projections, (channels, np.arange(head_dim)), strict=False)
        kv = [head_rows(name, spec.num_kv_heads, kv_heads, head_dim, each) for name, each in orders]
        self.qkv_proj = Linear(hidden_size, [q, *kv], precision.of("qkv"), bias=spec.qkv_bias)
        self.gate = None
        if spec.output_gate:
            gate = head_rows("q_proj", spec.num_heads, heads, q_rows, np.arange(head_dim, q_rows))
            self.gate = Linear(hidden_size, [gate], precision.of("dense"), bias=spec.qkv_bias)
        self.o_proj = Linear(
            head_columns(spec.num_heads, heads, head_dim),
            [Projection("o_proj", hidden_size)],
            precision.of("dense"),
            bias=spec.output_bias,
            reduced_over=self._group,
        )
        self._heads = heads
        self.sinks = Vector(len(heads), precision.device) if spec.sinks else None
        self.cache = CacheSpec(
            CacheKind(spec.sliding_window), [(len(kv_heads), head_dim)] * len(kv)
        )
        self.floats_per_token = 4 * (spec.num_heads + spec.num_kv_heads) * head_dim
        self.floats_per_token += 2 * q.size * spec.output_gate

        norms, self._normed_heads = [], (1, 1)
        if spec.qk_norm == "each head":
            names = ("q_norm", "k_norm") if kv else ("q_norm",)
            norms = [Projection(name, head_dim, channels) for name in names]
            self._normed_heads = len(heads), len(kv_heads) if kv else 0
        elif spec.qk_norm == "all heads":
            norms = [q._replace(name="q_norm"), kv[0]._replace(name="k_norm")]
        self._norms = [(norm, Vector(norm.size, precision.device)) for norm in norms]
        ones = np.ones(head_dim, np.float32)
        self._value_norm = precision.device.tensor(ones) if spec.value_norm else None
        # With more ranks than KV heads, a sum over the ranks counts each key several times.
        kv_copies = sum(other == kv_heads for _, other in shards)
        self._summed_channels = q.outputs, spec.num_kv_heads * head_dim * kv_copies

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from self.qkv_proj.sources(prefix)
        if self.gate:
            yield from self.gate.sources(prefix)
        yield from self.o_proj.sources(prefix)
        if self.sinks:
            shape = (self.spec.num_heads,)
            yield WeightSource(f"{prefix}sinks", shape, self.sinks, rows=self._heads)
        offset = self.spec.qk_norm_offset
        for (name, size, rows), weight in self._norms:
            yield WeightSource(f"{prefix}{name}.weight", (size,), weight, rows=rows, offset=offset)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, rope_table: paddle.Tensor | None, cache: LayerCache
    ) -> paddle.Tensor:
        qkv, (key_cache, value_cache) = self.qkv_proj(x), cache
        if self._norms:
            qkv = self._normalize(qkv)
        attended = ops.paged_attention(
            qkv,
            key_cache,
            value_cache,
            plan.block_tables[self.cache.kind],
            plan.query_starts,
            plan.lengths,
            rope=rope_table,
            scale=self.spec.scale,
            window=self.spec.sliding_window,
            sinks=self.sinks and self.sinks.value,
            read_only=not self.cache.shapes,
        )
        if self.gate:
            attended = ops.multiply(attended, self.gate(x), sigmoid=True)
        return self.o_proj(attended)

    def _normalize(self, qkv: paddle.Tensor) -> paddle.Tensor:
        q_norm, k_norm = (self._norms[end][1].value for end in (0, -1))
        epsilon, group = self.spec.qk_norm_epsilon, self._group
        if self.spec.qk_norm == "each head" or group.size == 1:
            return ops.qk_norm(
                qkv, q_norm, k_norm, *self._normed_heads, epsilon, v_weight=self._value_norm
            )
        # The ranks exchange only their parts of the mean squares.
        options = *self._summed_channels, epsilon, group.communicator.number
        return library.sharded_qk_norm(qkv, q_norm, k_norm, *options)[0]
