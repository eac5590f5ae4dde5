"""The whole decoder. A step calls only our ops and collectives, so it can be recorded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.attention import Attention
from paddle_moe.decoder.bit_allocation import eight_bit_parts
from paddle_moe.decoder.feed_forward import Mlp, Moe
from paddle_moe.decoder.latent_attention import MAX_PART_KEYS, LatentAttention, split_step
from paddle_moe.decoder.linear import RmsNorm
from paddle_moe.decoder.plan import LayerCache, Selection, StepPart, StepPlan
from paddle_moe.decoder.recurrent import DeltaNet, Mamba2, RecurrentMixer
from paddle_moe.decoder.rope import Rope
from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MlpSpec,
    MoeSpec,
)
from paddle_moe.decoder.weights import Matrix, Precision, Vector, WeightSource
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.ranks import Ranks

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"

Mixer = Attention | LatentAttention | RecurrentMixer
# The module for each kind of spec. All take (spec, hidden size, precision, ranks), and return this
# rank's term of a sum over the tensor-parallel group.
_MODULES: dict[type, type[Mixer | Mlp | Moe]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: DeltaNet,
    Mamba2Spec: Mamba2,
    MlpSpec: Mlp,
    MoeSpec: Moe,
}


class Sublayer(NamedTuple):
    """A layer's mixer or feed-forward:

    residual += residual_scale * finish(module(norm(residual)))
    """

    layer_index: int
    norm: RmsNorm
    module: Mixer | Mlp | Moe
    summed_over: Group
    output_norm: RmsNorm | None
    residual_scale: float

    def sources(self) -> Iterator[WeightSource]:
        prefix = f"model.layers.{self.layer_index}."
        yield from self.norm.sources(prefix)
        yield from self.module.sources(f"{prefix}{self.module.checkpoint_name}.")
        if self.output_norm:
            yield from self.output_norm.sources(prefix)

    def finish(self, x: paddle.Tensor) -> paddle.Tensor:
        x = self.summed_over.all_reduce(x)
        return self.output_norm(x) if self.output_norm else x


def _sublayers(spec: DecoderSpec, precision: Precision, ranks: Ranks) -> Iterator[Sublayer]:
    norm = partial(RmsNorm, size=spec.hidden_size, device=precision.device)
    for index, layer in enumerate(spec.layers):
        for before, half, after in (
            (layer.mixer_norm, layer.mixer, layer.mixer_output_norm),
            (layer.feed_forward_norm, layer.feed_forward, layer.feed_forward_output_norm),
        ):
            if half:
                module = _MODULES[type(half)](half, spec.hidden_size, precision, ranks)  # type: ignore[arg-type]
                output_norm = norm(after) if after else None
                yield Sublayer(
                    index,
                    norm(before),
                    module,
                    ranks.tensor,
                    output_norm,
                    layer.residual_scale,
                )


class Decoder:
    """This rank's shard of the model."""

    def __init__(self, spec: DecoderSpec, precision: Precision, ranks: Ranks | None = None) -> None:
        if spec.overflows_float16 and precision.device.is_gpu:
            precision = replace(precision, dtype=precision.dtype or "bfloat16")
        self.spec, self.precision, device = spec, precision, precision.device
        self.ranks = ranks = ranks or Ranks()
        self._vocab_shard = ranks.tensor.shard(spec.vocab_size)
        for_head = precision.at_least_8_bits()
        for_embedding = precision.unquantized() if for_head == precision else for_head
        self.embedding = Matrix((len(self._vocab_shard), spec.hidden_size), for_embedding)
        in_layers = replace(precision, eight_bit_parts=eight_bit_parts(spec))
        self.sublayers = list(_sublayers(spec, in_layers, ranks))
        self.mixers = [each.module for each in self.sublayers if isinstance(each.module, Mixer)]
        self._latent_mixers = [each for each in self.mixers if isinstance(each, LatentAttention)]
        self.moe_layers = {
            each.layer_index: each.module for each in self.sublayers if isinstance(each.module, Moe)
        }
        self.exchanges_tokens = bool(self.moe_layers) and ranks.data.size > 1
        """Whether the replicas need each other's experts, and so must all take every step."""
        self.final_norm = RmsNorm(spec.final_norm, spec.hidden_size, device, spec.logit_scale)
        shared = spec.tied_embeddings and for_head == for_embedding
        self.head = self.embedding if shared else Matrix(self.embedding.shape, for_head)
        self.head_bias = None
        if spec.head_bias:
            self.head_bias = Vector(len(self._vocab_shard), device, spec.logit_scale)
        self._rope_frequencies = {
            rope: device.tensor(np.array(rope.frequencies, np.float32))
            for rope in dict.fromkeys(mixer.rope for mixer in spec.mixers)
            if rope
        }

    def sources(self) -> Iterator[WeightSource]:
        shape, rows = (self.spec.vocab_size, self.spec.hidden_size), self._vocab_shard
        yield WeightSource(EMBEDDING_NAME, shape, self.embedding, rows=rows)
        for sublayer in self.sublayers:
            yield from sublayer.sources()
        yield from self.final_norm.sources("model.")
        if self.head is not self.embedding:
            name = EMBEDDING_NAME if self.spec.tied_embeddings else HEAD_NAME
            yield WeightSource(name, shape, self.head, rows=rows)
        if self.head_bias:
            yield WeightSource("lm_head.bias", shape[:1], self.head_bias, rows=rows)

    def parameters(self) -> list[Matrix | Vector]:
        return list(dict.fromkeys(source.parameter for source in self.sources()))

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's state in this rank's recurrent layers."""
        caches = [mixer.cache for mixer in self.mixers if mixer.cache.kind.recurrent]
        return sum(4 * math.prod(shape) for cache in caches for shape in cache.shapes)

    @property
    def _activation_dtype(self) -> str:
        if not self.precision.device.is_gpu:
            return "float32"
        # A quantised embedding does not show the model's type, and bfloat16 does not overflow.
        stored = {
            kind if isinstance(kind, str) else "bfloat16" for kind in self.embedding.stored_types
        }
        return self.precision.dtype or self.precision.float_format(stored)

    def dummy_step(self) -> None:
        """Runs the MoE layers with no tokens, as other replicas still dispatch to these experts."""
        no_tokens = paddle.empty([0, self.spec.hidden_size], self._activation_dtype)
        for moe in self.moe_layers.values():
            moe(no_tokens)

    def latent_parts(self, counts: Sequence[int], lengths: Sequence[int]) -> list[StepPart]:
        """`StepPlan.latent_parts` for sequences with `counts` queries."""
        expands = self._latent_mixers and all(each.can_expand for each in self._latent_mixers)
        return split_step(self.precision.device, counts, lengths) if expands else []

    def expansion_floats(self, max_length: int, max_batch_size: int) -> int:
        """The size of the buffers that grow with the keys of a long MLA prefill."""
        keys = min(max(max_length, MAX_PART_KEYS), max_batch_size * max_length)
        return keys * max((each.floats_per_expanded_key for each in self._latent_mixers), default=0)

    def gather_logits(self, shard: paddle.Tensor) -> paddle.Tensor:
        return self.ranks.tensor.gather_columns(shard, self.spec.vocab_size)

    def rope_tables(self, positions: paddle.Tensor) -> dict[Rope | None, paddle.Tensor]:
        return {
            rope: ops.rope_table(positions, frequencies, rope.scale)
            for rope, frequencies in self._rope_frequencies.items()
        }

    def embed(self, token_ids: paddle.Tensor) -> paddle.Tensor:
        shard = ops.embedding(
            token_ids,
            self.embedding.value,
            scale=self.spec.embedding_scale,
            dtype=self._activation_dtype,
            first_id=self._vocab_shard.start,
            vocabulary=self.spec.vocab_size,
        )
        return self.ranks.tensor.all_reduce(shard)

    def __call__(self, plan: StepPlan, caches: Sequence[LayerCache]) -> paddle.Tensor:
        """This rank's vocabulary shard of the float32 logits. `caches` is in mixer order."""
        dtype, rope_tables = self._activation_dtype, self.rope_tables(plan.positions)
        plan = plan._replace(selection=Selection())
        residual, remaining_caches = self.embed(plan.token_ids), iter(caches)
        # One kernel adds a sublayer's output to the residual and applies the next norm.
        first_norm, *next_norms = *(each.norm for each in self.sublayers), self.final_norm
        x = first_norm(residual)
        for sublayer, next_norm in zip(self.sublayers, next_norms, strict=True):
            module = sublayer.module
            if isinstance(module, Mixer):
                x = module(x, plan, rope_tables.get(module.spec.rope), next(remaining_caches))
            elif isinstance(module, Moe):
                x = module(x, plan.real_tokens)
            else:
                x = module(x)
            if module is self.mixers[-1] and plan.logit_rows is not None:
                # After the last mixer no token depends on another, so the other rows are dropped.
                x = ops.embedding(plan.logit_rows, x, dtype=dtype)
                residual = ops.embedding(plan.logit_rows, residual, dtype=dtype)
            x, residual = next_norm(
                sublayer.finish(x), residual=residual, x_scale=sublayer.residual_scale
            )
        return self._logits(x)

    def _logits(self, x: paddle.Tensor) -> paddle.Tensor:
        bias, cap = self.head_bias and self.head_bias.value, self.spec.logit_cap
        logits = ops.linear(x, self.head.value, bias, float32_output=True)
        return ops.soft_cap(logits, cap) if cap else logits
