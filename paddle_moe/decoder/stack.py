"""Embedding, layers and head. A step calls only our ops and collectives, so it can be recorded."""

from collections.abc import Iterator, Sequence

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.attention import Attention
from paddle_moe.decoder.feed_forward import Mlp, RoutedExperts
from paddle_moe.decoder.latent_attention import LatentAttention
from paddle_moe.decoder.plan import LayerCache, StepPlan
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.weights import Matrix, Precision, Source, Vector, whole
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.ranks import Ranks

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"


class DecoderLayer:
    def __init__(self, spec: DecoderSpec, index: int, precision: Precision, ranks: Ranks) -> None:
        self.attention_norm = Vector(spec.hidden, precision.device)
        self.attention = (
            LatentAttention(spec, spec.latent, precision, ranks.tensor)
            if spec.latent
            else Attention(spec, index, precision, ranks.tensor)
        )
        self.mlp_norm = Vector(spec.hidden, precision.device)
        self.mlp = (
            RoutedExperts(spec, spec.experts, precision, ranks)
            if spec.experts and index in spec.experts.layers
            else Mlp(spec, spec.mlp_width, precision, ranks.tensor)
        )

    def sources(self, prefix: str) -> Iterator[Source]:
        yield whole(f"{prefix}input_layernorm.weight", self.attention_norm)
        yield from self.attention.sources(f"{prefix}self_attn.")
        yield whole(f"{prefix}post_attention_layernorm.weight", self.mlp_norm)
        yield from self.mlp.sources(f"{prefix}mlp.")


class Decoder:
    """This rank's shard of the model."""

    def __init__(self, spec: DecoderSpec, precision: Precision, ranks: Ranks | None = None) -> None:
        self.spec, self.precision = spec, precision
        self.ranks = ranks = ranks or Ranks()
        self._words = words = ranks.tensor.shard(spec.vocabulary)
        for_head = precision.at_least_8_bits()
        for_embedding = precision.unquantized() if for_head == precision else for_head
        self.embedding = Matrix((len(words), spec.hidden), for_embedding)
        self.layers = [DecoderLayer(spec, index, precision, ranks) for index in range(spec.layers)]
        self.final_norm = Vector(spec.hidden, precision.device, spec.logit_scale)
        shared = spec.tied_embeddings and for_head == for_embedding
        self.head = self.embedding if shared else Matrix(self.embedding.shape, for_head)
        self.head_bias = None
        if spec.head_bias:
            self.head_bias = Vector(len(words), precision.device, spec.logit_scale)
        self._frequencies = precision.device.tensor(np.array(spec.rope.frequencies, np.float32))

    def sources(self) -> Iterator[Source]:
        shape = (self.spec.vocabulary, self.spec.hidden)
        yield Source(EMBEDDING_NAME, shape, self.embedding, rows=self._words)
        for index, layer in enumerate(self.layers):
            yield from layer.sources(f"model.layers.{index}.")
        yield whole("model.norm.weight", self.final_norm)
        if self.head is not self.embedding:
            name = EMBEDDING_NAME if self.spec.tied_embeddings else HEAD_NAME
            yield Source(name, shape, self.head, rows=self._words)
        if self.head_bias:
            yield Source("lm_head.bias", shape[:1], self.head_bias, rows=self._words)

    def parameters(self) -> list[Matrix | Vector]:
        return list(dict.fromkeys(source.parameter for source in self.sources()))

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())

    @property
    def _dtype(self) -> str:
        if not self.precision.device.is_gpu:
            return "float32"
        stored = self.precision.unquantized().format_for(self.embedding.stored_types)
        return self.precision.dtype or stored

    def count_expert_tokens(self) -> dict[int, paddle.Tensor]:
        """Starts counting, into these tensors, by layer. Call it before the first step."""
        counts = {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer.mlp, RoutedExperts) and self.spec.experts:
                zeros = np.zeros(self.spec.experts.count, np.int64)
                counts[index] = layer.mlp.counts = self.precision.device.tensor(zeros)
        return counts

    def serve_other_replicas(self) -> None:
        """A step of a replica that has no tokens. Its experts are needed all the same."""
        nothing = paddle.empty([0, self.spec.hidden], self._dtype)
        for layer in self.layers:
            if isinstance(layer.mlp, RoutedExperts):
                layer.mlp(nothing)

    def gather_logits(self, shard: paddle.Tensor) -> paddle.Tensor:
        return self.ranks.tensor.gather_columns(shard, self.spec.vocabulary)

    def __call__(self, plan: StepPlan, caches: Sequence[LayerCache]) -> paddle.Tensor:
        """This rank's shard of the float32 logits of the plan's `logit_rows`."""
        spec, dtype, total = self.spec, self._dtype, self.ranks.tensor.all_reduce

        def add_and_norm(
            x: paddle.Tensor, residual: paddle.Tensor, norm: Vector
        ) -> tuple[paddle.Tensor, paddle.Tensor]:
            return ops.rms_norm(
                x, norm.value, spec.norm_epsilon, residual=residual, x_scale=spec.residual_scale
            )

        rope = ops.rope_table(plan.positions, self._frequencies, spec.rope.scale)
        residual = total(
            ops.embedding(
                plan.token_ids,
                self.embedding.value,
                scale=spec.embedding_scale,
                dtype=dtype,
                first_id=self._words.start,
                vocabulary=spec.vocabulary,
            )
        )
        x = ops.rms_norm(residual, self.layers[0].attention_norm.value, spec.norm_epsilon)
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        for layer, cache, next_norm in zip(self.layers, caches, next_norms, strict=True):
            x = layer.attention(x, plan, rope, cache)
            if layer is self.layers[-1] and plan.logit_rows is not None:
                # Nothing reads the other rows once the last keys and values are cached.
                x = ops.embedding(plan.logit_rows, x, dtype=dtype)
                residual = ops.embedding(plan.logit_rows, residual, dtype=dtype)
            x, residual = add_and_norm(total(x), residual, layer.mlp_norm)
            x, residual = add_and_norm(total(layer.mlp(x)), residual, next_norm)
        return ops.linear(
            x, self.head.value, self.head_bias and self.head_bias.value, float32_output=True
        )
