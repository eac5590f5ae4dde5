"""The whole decoder. A step calls only our ops and collectives, so it can be recorded."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.bit_allocation import eight_bit_parts
from paddle_moe.decoder.feed_forward import Moe
from paddle_moe.decoder.latent_attention import MAX_PART_KEYS, LatentAttention, split_step
from paddle_moe.decoder.layer_embeddings import TABLE_NAME, EmbeddingGate, LayerEmbeddings
from paddle_moe.decoder.linear import RmsNorm
from paddle_moe.decoder.plan import LayerCache, Selection, StepPart, StepPlan
from paddle_moe.decoder.rope import Rope
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.sublayers import Mixer, sublayers_of
from paddle_moe.decoder.weights import Matrix, Precision, Vector, WeightSource
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.ranks import Ranks

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"
# The tensors whose rows are looked up, and not multiplied.
TABLE_NAMES = EMBEDDING_NAME, TABLE_NAME

RopeTables = dict[Rope | None, paddle.Tensor]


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
        self.layer_embeddings = None
        if spec.layer_embeddings:
            self.layer_embeddings = LayerEmbeddings(spec, precision, self._vocab_shard)
        in_layers = replace(precision, eight_bit_parts=eight_bit_parts(spec))
        layers = (sublayers_of(spec, index, in_layers, ranks) for index in range(len(spec.layers)))
        self.sublayers = list(itertools.chain(*layers))
        self.mixers = [each.module for each in self.sublayers if isinstance(each.module, Mixer)]
        self._mixer_layers = [index for index, layer in enumerate(spec.layers) if layer.mixer]
        last = max(index for index, mixer in enumerate(self.mixers) if mixer.cache.shapes)
        self._last_writer, *self.late_readers = self.mixers[last:]
        """The last mixer that writes a cache, and those after it."""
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

    def embedding_sources(self) -> Iterator[WeightSource]:
        shape = self.spec.vocab_size, self.spec.hidden_size
        yield WeightSource(EMBEDDING_NAME, shape, self.embedding, rows=self._vocab_shard)
        if self.layer_embeddings:
            yield from self.layer_embeddings.sources()

    def sources(self) -> Iterator[WeightSource]:
        shape, rows = (self.spec.vocab_size, self.spec.hidden_size), self._vocab_shard
        yield from self.embedding_sources()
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

        def floats(mixer: LatentAttention) -> int:
            length = min(max_length, mixer.spec.index_topk or max_length)
            keys = min(max(length, MAX_PART_KEYS), max_batch_size * length)
            return keys * mixer.floats_per_expanded_key

        return max(map(floats, self._latent_mixers), default=0)

    def gather_logits(self, shard: paddle.Tensor) -> paddle.Tensor:
        return self.ranks.tensor.gather_columns(shard, self.spec.vocab_size)

    def rope_tables(self, positions: paddle.Tensor) -> RopeTables:
        return {
            rope: ops.rope_table(positions, frequencies, rope.scale)
            for rope, frequencies in self._rope_frequencies.items()
        }

    def embed(self, token_ids: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor | None]:
        """The start of the residual stream, and the per-layer embeddings if there are any."""
        embedded = self._look_up(token_ids, self.embedding, self.spec.embedding_scale)
        if not (per_layer := self.layer_embeddings):
            return embedded, None
        rows = self._look_up(token_ids, per_layer.table, per_layer.table_scale)
        return embedded, per_layer(embedded, rows)

    def _look_up(self, token_ids: paddle.Tensor, table: Matrix, scale: float) -> paddle.Tensor:
        shard = ops.embedding(
            token_ids,
            table.value,
            scale=scale,
            dtype=self._activation_dtype,
            first_id=self._vocab_shard.start,
            vocabulary=self.spec.vocab_size,
        )
        return self.ranks.tensor.all_reduce(shard)

    def __call__(self, plan: StepPlan, caches: Sequence[LayerCache]) -> paddle.Tensor:
        """This rank's vocabulary shard of the float32 logits. `caches` is in mixer order."""
        plan, rope_tables = plan._replace(selection=Selection()), self.rope_tables(plan.positions)
        residual, per_layer = self.embed(plan.token_ids)
        cache_of = dict(zip(self._mixer_layers, caches, strict=True))
        # One kernel adds a sublayer's output to the residual and applies the next norm.
        first_norm, *next_norms = *(each.norm for each in self.sublayers), self.final_norm
        x = first_norm(residual)
        for sublayer, next_norm in zip(self.sublayers, next_norms, strict=True):
            module = sublayer.module
            if isinstance(module, Mixer):
                x = module(
                    x, plan, rope_tables.get(module.spec.rope), cache_of[sublayer.cache_layer]
                )
            elif isinstance(module, Moe):
                x = module(x, plan.real_tokens)
            else:
                x = module(x, per_layer) if isinstance(module, EmbeddingGate) else module(x)
            if module is self._last_writer and plan.logit_rows is not None:
                # No later result reaches another token, so only the rows that get logits go on.
                x, residual, per_layer = self._logit_rows(plan, x, residual, per_layer)
                plan, rope_tables = self._for_late_readers(plan, rope_tables)
            scales = {"x_scale": sublayer.residual_scale, "sum_scale": sublayer.sum_scale}
            x, residual = next_norm(sublayer.finish(x), residual=residual, **scales)
        return self._logits(x)

    def _logit_rows(self, plan: StepPlan, *tensors: paddle.Tensor | None) -> list[paddle.Tensor]:
        dtype = self._activation_dtype
        return [x if x is None else ops.embedding(plan.logit_rows, x, dtype=dtype) for x in tensors]

    def _for_late_readers(
        self, plan: StepPlan, rope_tables: RopeTables
    ) -> tuple[StepPlan, RopeTables]:
        """The plan and the tables with only the logit rows for queries."""
        ropes = dict.fromkeys(mixer.spec.rope for mixer in self.late_readers if mixer.spec.rope)
        tables: RopeTables = {
            rope: ops.embedding(plan.logit_rows, rope_tables[rope]) for rope in ropes
        }
        return plan._replace(query_starts=plan.logit_starts), tables

    def _logits(self, x: paddle.Tensor) -> paddle.Tensor:
        bias, cap = self.head_bias and self.head_bias.value, self.spec.logit_cap
        logits = ops.linear(x, self.head.value, bias, float32_output=True)
        return ops.soft_cap(logits, cap) if cap else logits
