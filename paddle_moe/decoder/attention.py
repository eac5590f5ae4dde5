"""Attention with grouped heads."""

from collections.abc import Iterator

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.linear import Linear
from paddle_moe.decoder.plan import LayerCache, StepPlan
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.weights import Columns, Part, Precision, Source, Vector, stacked
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import unrecorded
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.layout import split_heads


def rotated_channels(spec: DecoderSpec) -> np.ndarray:
    """A head's rotated channels in the order that the kernels want: partners half the run apart.

    Queries and keys that are reordered alike give the same scores, so interleaving costs nothing
    once the weights are loaded.
    """
    channels = np.arange(2 * len(spec.rope.frequencies))
    return channels.reshape(-1, 2).T.ravel() if spec.interleaved_rope else channels


def head_rows(name: str, heads: int, kept: range, width: int, channels: np.ndarray) -> Part:
    """The given channels of some heads of a projection."""
    return Part(name, heads * width, (np.array(kept)[:, None] * width + channels).ravel())


def output_projection(
    spec: DecoderSpec, heads: range, precision: Precision, group: Group
) -> Linear:
    width = spec.value_width
    columns = Columns(spec.heads * width, range(heads.start * width, heads.stop * width))
    parts = [Part("o_proj", spec.hidden)]
    return Linear(columns, parts, precision, bias=spec.output_bias, summed_over=group)


class Attention:
    """This rank's heads. The results of a group's ranks add up to the layer's."""

    def __init__(self, spec: DecoderSpec, index: int, precision: Precision, group: Group) -> None:
        shards = split_heads(spec.heads, spec.kv_heads, group.size)
        heads, kv_heads = shards[group.index]
        rotated = rotated_channels(spec)
        channels = np.concatenate([rotated, np.arange(len(rotated), spec.key_width)])
        parts = [
            head_rows("q_proj", spec.heads, heads, spec.key_width, channels),
            head_rows("k_proj", spec.kv_heads, kv_heads, spec.key_width, channels),
            head_rows(
                "v_proj", spec.kv_heads, kv_heads, spec.value_width, np.arange(spec.value_width)
            ),
        ]
        self.qkv = Linear(spec.hidden, parts, precision, bias=spec.qkv_bias)
        self.out = output_projection(spec, heads, precision, group)
        self.cache_heads = [(len(kv_heads), spec.key_width), (len(kv_heads), spec.value_width)]
        self._spec, self._window, self._group = spec, spec.windows.get(index), group

        self._norms: list[tuple[Part, Vector]] = []
        for name, projection in zip(
            ("q_norm", "k_norm") if spec.qk_norm else (), parts, strict=False
        ):
            part = projection._replace(name=name)
            if spec.qk_norm == "each head":
                part = Part(name, spec.key_width, channels)
            self._norms.append((part, Vector(part.size, precision.device)))
        self._normed_heads = (len(heads), len(kv_heads)) if spec.qk_norm == "each head" else (1, 1)
        self._widths = [part.size for part in parts]
        kv_copies = sum(other == kv_heads for _, other in shards)
        self._mean_weights = 1 / parts[0].outputs, 1 / (parts[1].outputs * kv_copies)

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.qkv.sources(prefix)
        yield from self.out.sources(prefix)
        for part, norm in self._norms:
            yield from stacked(prefix, [part], ".weight", norm)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, rope: paddle.Tensor, cache: LayerCache
    ) -> paddle.Tensor:
        qkv = self.qkv(x)
        if self._spec.qk_norm == "all heads" and self._group.size > 1:
            qkv = unrecorded(self._norm_across_ranks, qkv)
        elif self._norms:
            (_, q_norm), (_, k_norm) = self._norms
            qkv = ops.qk_norm(
                qkv, q_norm.value, k_norm.value, *self._normed_heads, self._spec.norm_epsilon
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

    def _norm_across_ranks(self, qkv: paddle.Tensor) -> paddle.Tensor:
        """Only the means of the squares travel."""
        q, k, v = paddle.split(qkv.astype("float32"), self._widths, axis=1)
        shares = [
            x.square().sum(1, keepdim=True) * weight
            for x, weight in zip((q, k), self._mean_weights, strict=True)
        ]
        scales = paddle.rsqrt(
            self._group.all_reduce(paddle.concat(shares, 1)) + self._spec.norm_epsilon
        )
        (_, q_norm), (_, k_norm) = self._norms
        q, k = q * scales[:, :1] * q_norm.value, k * scales[:, 1:] * k_norm.value
        return paddle.concat([q, k, v], 1).astype(qkv.dtype)
