"""Multi-head latent attention (MLA).

A head's keys and values are linear in a token's latent, which all heads share, so only the latent
is cached. The absorbed form applies the key up-projection to the queries instead, and the value
up-projection to attention's output. For a long prefill, a GPU expands the keys and values.

A sparse layer attends only to the keys that an indexer selects, in the absorbed form.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.attention import head_columns, head_rows
from paddle_moe.decoder.indexer import Indexer
from paddle_moe.decoder.linear import Linear, Projection, RmsNorm
from paddle_moe.decoder.plan import CacheKind, CacheSpec, LayerCache, StepPart, StepPlan
from paddle_moe.decoder.spec import LatentAttentionSpec, NormSpec
from paddle_moe.decoder.weights import Matrix, Precision, WeightSource
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.ranks import Ranks

# At DeepSeek's sizes, expanding a key costs what 240 queries save on it.
MIN_EXPANDED_QUERIES = 256
# Sequences are expanded together until they have this many keys.
MAX_PART_KEYS = 1 << 16
_MAX_GPU_HEAD_DIM = 256


def split_step(device: Device, counts: Sequence[int], lengths: Sequence[int]) -> list[StepPart]:
    """Divides sequences with `counts` queries into expanded parts, and a part for the others."""
    if max(counts) < MIN_EXPANDED_QUERIES:
        return []
    labels, blocks = np.zeros(len(counts), int), [0]
    for s in np.flatnonzero(np.array(counts) >= MIN_EXPANDED_QUERIES).tolist():
        own = -(-lengths[s] // ops.CACHE_BLOCK_TOKENS)
        if not blocks[-1] or (blocks[-1] + own) * ops.CACHE_BLOCK_TOKENS > MAX_PART_KEYS:
            blocks.append(0)
        blocks[-1] += own
        labels[s] = len(blocks) - 1

    def tensor(array: np.ndarray) -> paddle.Tensor:
        return device.tensor(array.astype(np.int32))

    parts = []
    for label in np.unique(labels):
        inside = np.repeat(labels == label, counts)
        starts = tensor(np.cumsum([0, *np.where(labels == label, counts, 0)]))
        if inside.all():
            return [StepPart(None, None, starts, blocks[label])]
        part_rows = tensor(np.where(inside, inside.cumsum() - 1, len(inside) - 1))
        parts.append(StepPart(tensor(np.flatnonzero(inside)), part_rows, starts, blocks[label]))
    return parts


def _take_rows(
    rows: paddle.Tensor, table: paddle.Tensor, bound: int | None = None
) -> paddle.Tensor:
    """A row that is past the table's end and below `bound` gives zeros."""
    return ops.embedding(rows, table, dtype=table.dtype.name.lower(), vocabulary=bound)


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
        self.floats_per_token = 4 * len(heads) * (nope_dim + spec.v_head_dim + latent)
        # Two selections, and a GPU's lists of the selected keys' places and scales.
        self.floats_per_token += 4 * (spec.index_topk or 0)
        self.indexer = spec.indexer and Indexer(spec, hidden_size, precision)
        if self.indexer:
            self.cache = CacheSpec(CacheKind(), [(1, cached), self.indexer.cache_shape])
            self.floats_per_token += self.indexer.floats_per_token
        head_dims = nope_dim + spec.rope.dim, spec.v_head_dim
        self.can_expand = precision.device.is_gpu and max(head_dims) <= _MAX_GPU_HEAD_DIM
        # The latents and one head's keys and values. The op adds heads only up to 256 MiB.
        self.floats_per_expanded_key = (cached + sum(head_dims)) * self.can_expand

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        queries = *self.q_down, self.q_nope, self.q_rope
        for module in (*queries, self.kv_down, self.kv_norm, self.k_rope, self.o_proj):
            yield from module.sources(prefix)
        if self.indexer:
            yield from self.indexer.sources(f"{prefix}indexer.")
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
        selected = self._select(x, q, plan, rope_table, cache)
        if selected is not None or not plan.latent_parts:
            whole = StepPart(None, None, plan.query_starts, 0)
            return self.o_proj(self._attend(x, q, rope_table, cache[0], plan, whole, selected))

        def attend(part: StepPart) -> paddle.Tensor:
            if part.rows is None:
                return self._attend(x, q, rope_table, cache[0], plan, part)
            own = (
                _take_rows(part.rows, x),
                _take_rows(part.rows, q),
                _take_rows(part.rows, rope_table),
            )
            return _take_rows(part.part_rows, self._attend(*own, cache[0], plan, part), x.shape[0])

        return self.o_proj(reduce(ops.add_shared, map(attend, plan.latent_parts)))

    def _select(
        self,
        x: paddle.Tensor,
        q: paddle.Tensor,
        plan: StepPlan,
        rope_table: paddle.Tensor,
        cache: LayerCache,
    ) -> paddle.Tensor | None:
        """The keys of each query, or None for all. Selecting all gives the same bits on CPU."""
        if not self.spec.index_topk:
            return None
        assert plan.selection
        if self.indexer:
            plan.selection.keys = self.indexer(x, q, plan, rope_table, cache[1])
        max_length = plan.block_tables[self.cache.kind].shape[1] * ops.CACHE_BLOCK_TOKENS
        return plan.selection.keys if max_length > self.spec.index_topk else None

    def _attend(
        self,
        x: paddle.Tensor,
        q: paddle.Tensor,
        rope_table: paddle.Tensor,
        cache: paddle.Tensor,
        plan: StepPlan,
        part: StepPart,
        selected: paddle.Tensor | None = None,
    ) -> paddle.Tensor:
        q_nope, key_up, value_up = self.q_nope(q), self.key_up.value, self.value_up.value
        inputs = self.q_rope(q), self.kv_norm(self.kv_down(x)), self.k_rope(x)
        paged = cache, plan.block_tables[self.cache.kind], part.query_starts, plan.lengths
        scale, blocks = self.spec.scale, part.expanded_blocks
        if blocks:
            return ops.expanded_attention(
                q_nope,
                *inputs,
                key_up,
                value_up,
                *paged,
                rope=rope_table,
                scale=scale,
                max_blocks=blocks,
            )
        q_latent = ops.head_linear(q_nope, key_up)
        attended = ops.latent_attention(
            q_latent, *inputs, *paged, rope=rope_table, scale=scale, selected=selected
        )
        return ops.head_linear(attended, value_up)
