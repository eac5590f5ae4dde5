"""Embedding, layers and head. A step calls nothing but paddle_moe's ops, so it can be recorded."""

from collections.abc import Iterator, Sequence

import numpy as np

from paddle_moe import ops
from paddle_moe.layers.attention import Attention
from paddle_moe.layers.feed_forward import Mlp, RoutedExperts
from paddle_moe.layers.latent_attention import LatentAttention
from paddle_moe.layers.plan import LayerCache, StepPlan
from paddle_moe.layers.spec import DecoderSpec
from paddle_moe.layers.weights import Matrix, Precision, Source, Vector, whole
from paddle_moe.ops.native import paddle

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"


class DecoderLayer:
    def __init__(self, spec: DecoderSpec, index: int, precision: Precision) -> None:
        self.attention_norm = Vector(spec.hidden, precision.device)
        self.attention = (
            LatentAttention(spec, spec.latent, precision)
            if spec.latent
            else Attention(spec, index, precision)
        )
        self.mlp_norm = Vector(spec.hidden, precision.device)
        self.mlp = (
            RoutedExperts(spec, spec.experts, precision)
            if spec.experts and index in spec.experts.layers
            else Mlp(spec, spec.mlp_width, precision)
        )

    def sources(self, prefix: str) -> Iterator[Source]:
        yield whole(f"{prefix}input_layernorm.weight", self.attention_norm)
        yield from self.attention.sources(f"{prefix}self_attn.")
        yield whole(f"{prefix}post_attention_layernorm.weight", self.mlp_norm)
        yield from self.mlp.sources(f"{prefix}mlp.")


class Decoder:
    def __init__(self, spec: DecoderSpec, precision: Precision) -> None:
        self.spec, self.precision = spec, precision
        self.embedding = Matrix((spec.vocabulary, spec.hidden), precision.unquantized())
        self.layers = [DecoderLayer(spec, index, precision) for index in range(spec.layers)]
        self.final_norm = Vector(spec.hidden, precision.device, spec.logit_scale)
        shared = spec.tied_embeddings and not precision.quant_type
        self.head = self.embedding if shared else Matrix(self.embedding.shape, precision)
        self.head_bias = None
        if spec.head_bias:
            self.head_bias = Vector(spec.vocabulary, precision.device, spec.logit_scale)
        self._frequencies = precision.device.tensor(np.array(spec.rope.frequencies, np.float32))

    def sources(self) -> Iterator[Source]:
        yield whole(EMBEDDING_NAME, self.embedding)
        for index, layer in enumerate(self.layers):
            yield from layer.sources(f"model.layers.{index}.")
        yield whole("model.norm.weight", self.final_norm)
        if self.head is not self.embedding:
            yield whole(EMBEDDING_NAME if self.spec.tied_embeddings else HEAD_NAME, self.head)
        if self.head_bias:
            yield whole("lm_head.bias", self.head_bias)

    def parameters(self) -> list[Matrix | Vector]:
        return list(dict.fromkeys(source.parameter for source in self.sources()))

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())

    def __call__(self, plan: StepPlan, caches: Sequence[LayerCache]) -> paddle.Tensor:
        """The float32 logits of the plan's `logit_rows`."""
        spec, dtype = self.spec, "float32"
        if self.precision.device.is_gpu:
            dtype = self.precision.dtype or self.embedding.value.format

        def add_and_norm(
            x: paddle.Tensor, residual: paddle.Tensor, norm: Vector
        ) -> tuple[paddle.Tensor, paddle.Tensor]:
            return ops.rms_norm(
                x, norm.value, spec.norm_epsilon, residual=residual, x_scale=spec.residual_scale
            )

        rope = ops.rope_table(plan.positions, self._frequencies, spec.rope.scale)
        residual = ops.embedding(
            plan.token_ids, self.embedding.value, scale=spec.embedding_scale, dtype=dtype
        )
        x = ops.rms_norm(residual, self.layers[0].attention_norm.value, spec.norm_epsilon)
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        for layer, cache, next_norm in zip(self.layers, caches, next_norms, strict=True):
            x = layer.attention(x, plan, rope, cache)
            if layer is self.layers[-1] and plan.logit_rows is not None:
                # Nothing reads the other rows once the last keys and values are cached.
                x = ops.embedding(plan.logit_rows, x, dtype=dtype)
                residual = ops.embedding(plan.logit_rows, residual, dtype=dtype)
            x, residual = add_and_norm(x, residual, layer.mlp_norm)
            x, residual = add_and_norm(layer.mlp(x), residual, next_norm)
        return ops.linear(
            x, self.head.value, self.head_bias and self.head_bias.value, float32_output=True
        )
