"""Attention with grouped heads."""

from collections.abc import Iterator

import numpy as np

from paddle_moe import ops
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.plan import LayerCache, StepPlan
from paddle_moe.layers.spec import DecoderSpec
from paddle_moe.layers.weights import Part, Precision, Source, Vector, stacked
from paddle_moe.ops.native import paddle


def rotated_channels(spec: DecoderSpec) -> np.ndarray:
    """A head's rotated channels in the order that the kernels want: partners half the run apart.

    Queries and keys that are reordered alike give the same scores, so interleaving costs nothing
    once the weights are loaded.
    """
    channels = np.arange(2 * len(spec.rope.frequencies))
    return channels.reshape(-1, 2).T.ravel() if spec.interleaved_rope else channels


def head_rows(name: str, heads: int, width: int, channels: np.ndarray) -> Part:
    """The given channels of each head of a projection."""
    return Part(name, heads * width, (np.arange(heads)[:, None] * width + channels).ravel())


class Attention:
    def __init__(self, spec: DecoderSpec, index: int, precision: Precision) -> None:
        rotated = rotated_channels(spec)
        channels = np.concatenate([rotated, np.arange(len(rotated), spec.key_width)])
        parts = [
            head_rows("q_proj", spec.heads, spec.key_width, channels),
            head_rows("k_proj", spec.kv_heads, spec.key_width, channels),
            Part("v_proj", spec.kv_heads * spec.value_width),
        ]
        self.qkv = Linear(spec.hidden, parts, precision, bias=spec.qkv_bias)
        self.out = Linear(
            spec.heads * spec.value_width,
            [Part("o_proj", spec.hidden)],
            precision,
            bias=spec.output_bias,
        )
        self.cache_heads = [(spec.kv_heads, spec.key_width), (spec.kv_heads, spec.value_width)]
        self._spec, self._window = spec, spec.windows.get(index)

        self._norms: list[tuple[Part, Vector]] = []
        self._normed_heads: list[int] = []
        for name, heads in (
            (("q_norm", spec.heads), ("k_norm", spec.kv_heads)) if spec.qk_norm else ()
        ):
            together = heads if spec.qk_norm == "all heads" else 1
            part = head_rows(name, together, spec.key_width, channels)
            self._norms.append((part, Vector(part.size, precision.device)))
            self._normed_heads.append(heads // together)

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.qkv.sources(prefix)
        yield from self.out.sources(prefix)
        for part, norm in self._norms:
            yield from stacked(prefix, [part], ".weight", norm)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, rope: paddle.Tensor, cache: LayerCache
    ) -> paddle.Tensor:
        qkv = self.qkv(x)
        if self._norms:
            (_, q_norm), (_, k_norm) = self._norms
            heads, kv_heads = self._normed_heads
            qkv = ops.qk_norm(
                qkv, q_norm.value, k_norm.value, heads, kv_heads, self._spec.norm_epsilon
            )
        keys, values = cache
        attended = ops.paged_attention(
            qkv,
            keys,
            values,
            plan.block_tables,
            plan.query_starts,
            plan.lengths,
            rope=rope,
            scale=self._spec.attention_scale,
            window=self._window,
        )
        return self.out(attended)
