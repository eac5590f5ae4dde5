"""Multi-head latent attention (MLA).

A head's keys and values are linear in a token's latent, which all heads share. So only the latent
is cached: the keys' matrix is applied to the queries instead, and the values' to the result.
"""

from collections.abc import Iterator

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.attention import head_rows, output_projection, rotated_channels
from paddle_moe.decoder.linear import Linear
from paddle_moe.decoder.plan import LayerCache, StepPlan
from paddle_moe.decoder.spec import DecoderSpec, LatentSpec
from paddle_moe.decoder.weights import Matrix, Part, Precision, Source, Vector, whole
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group


class _Bottleneck:
    """A projection and a norm."""

    def __init__(
        self, spec: DecoderSpec, part: Part, norm_name: str, epsilon: float, precision: Precision
    ) -> None:
        self.down = Linear(spec.hidden, [part], precision, bias=spec.qkv_bias)
        self.norm = Vector(part.size, precision.device)
        self._norm_name, self._epsilon = norm_name, epsilon

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.down.sources(prefix)
        yield whole(f"{prefix}{self._norm_name}.weight", self.norm)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return ops.rms_norm(self.down(x), self.norm.value, self._epsilon)


class LatentAttention:
    """This rank's heads. Every rank of a group computes and caches the whole latent."""

    def __init__(
        self, spec: DecoderSpec, latent: LatentSpec, precision: Precision, group: Group
    ) -> None:
        rotated, heads, epsilon = (
            rotated_channels(spec),
            group.shard(spec.heads),
            latent.norm_epsilon,
        )
        self.q_down, q_name = None, "q_proj"
        if latent.query_width:
            part, q_name = Part("q_a_proj", latent.query_width), "q_b_proj"
            self.q_down = _Bottleneck(spec, part, "q_a_layernorm", epsilon, precision)
        self.q_plain, self.q_rope = (
            Linear(
                latent.query_width or spec.hidden,
                [head_rows(q_name, spec.heads, heads, spec.key_width + len(rotated), channels)],
                precision,
            )
            for channels in (np.arange(spec.key_width), spec.key_width + rotated)
        )
        cached = latent.width + len(rotated)
        latent_part, rope_part = (
            Part("kv_a_proj_with_mqa", cached, channels)
            for channels in (np.arange(latent.width), latent.width + rotated)
        )
        self.kv_down = _Bottleneck(spec, latent_part, "kv_a_layernorm", epsilon, precision)
        self.k_rope = Linear(spec.hidden, [rope_part], precision, bias=spec.qkv_bias)
        self.key_up = Matrix((len(heads), latent.width, spec.key_width), precision)
        self.value_up = Matrix((len(heads), spec.value_width, latent.width), precision)
        self.out = output_projection(spec, heads, precision, group)
        self.cache_heads = [(1, cached)]
        self._spec, self._width, self._heads = spec, latent.width, heads

    def sources(self, prefix: str) -> Iterator[Source]:
        for part in (self.q_down, self.q_plain, self.q_rope, self.kv_down, self.k_rope, self.out):
            if part:
                yield from part.sources(prefix)
        spec, name = self._spec, f"{prefix}kv_b_proj.weight"
        rows = np.arange(spec.heads * (spec.key_width + spec.value_width))
        shape = (len(rows), self._width)
        keys, values = np.hsplit(rows.reshape(spec.heads, -1)[self._heads], [spec.key_width])
        yield Source(name, shape, self.value_up, rows=values.ravel())
        for head, head_keys in enumerate(keys):
            yield Source(name, shape, self.key_up, head * self._width, head_keys, transposed=True)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, rope: paddle.Tensor, cache: LayerCache
    ) -> paddle.Tensor:
        q = self.q_down(x) if self.q_down else x
        attended = ops.latent_attention(
            ops.head_linear(self.q_plain(q), self.key_up.value),
            self.q_rope(q),
            self.kv_down(x),
            self.k_rope(x),
            cache[0],
            plan.block_tables,
            plan.query_starts,
            plan.lengths,
            rope=rope,
            scale=self._spec.attention_scale,
        )
        return self.out(ops.head_linear(attended, self.value_up.value))
