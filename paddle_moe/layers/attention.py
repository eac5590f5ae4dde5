from collections.abc import Iterator

from paddle_moe import ops
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.plan import LayerCache, StepPlan
from paddle_moe.layers.spec import DecoderSpec
from paddle_moe.layers.weights import Precision, Source
from paddle_moe.ops.native import paddle


class Attention:
    def __init__(self, spec: DecoderSpec, precision: Precision) -> None:
        parts = {
            "q_proj": spec.heads * spec.key_width,
            "k_proj": spec.kv_heads * spec.key_width,
            "v_proj": spec.kv_heads * spec.value_width,
        }
        self.qkv = Linear(spec.hidden, parts, precision, bias=spec.attention_bias)
        self.out = Linear(
            spec.heads * spec.value_width,
            {"o_proj": spec.hidden},
            precision,
            bias=spec.attention_bias,
        )
        self._scale = spec.attention_scale

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.qkv.sources(prefix)
        yield from self.out.sources(prefix)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, rope: paddle.Tensor, cache: LayerCache
    ) -> paddle.Tensor:
        attended = ops.paged_attention(
            self.qkv(x),
            cache.keys,
            cache.values,
            plan.block_tables,
            plan.query_starts,
            plan.lengths,
            rope=rope,
            scale=self._scale,
        )
        return self.out(attended)
