"""Per-layer embeddings, as in Gemma 4. Every rank computes all but the look-up for itself."""

from collections.abc import Iterator

from paddle_moe import ops
from paddle_moe.decoder.linear import Linear, Projection
from paddle_moe.decoder.spec import DecoderSpec, LayerEmbeddingSpec
from paddle_moe.decoder.weights import Matrix, Precision, Vector, WeightSource
from paddle_moe.ops.native import paddle

TABLE_NAME = "model.embed_tokens_per_layer.weight"
# The sum of a table's row and a projection is scaled to the size of one of them.
_MEAN_SCALE = 0.5**0.5


class LayerEmbeddings:
    """Makes each token's embeddings for all the layers, side by side."""

    def __init__(self, model: DecoderSpec, precision: Precision, vocab_shard: range) -> None:
        spec = model.layer_embeddings
        assert spec
        self._model, self._rows = model, vocab_shard
        width = len(model.layers) * spec.size
        # A step reads only a row for each token, so quantising the table would gain no speed.
        self.table = Matrix((len(vocab_shard), width), precision.unquantized())
        self.table_scale = spec.size**0.5 * _MEAN_SCALE
        projection = Projection("per_layer_model_projection", width)
        self._projection = Linear(model.hidden_size, [projection], precision.at_least_8_bits())
        self._norm = Vector(spec.size, precision.device, _MEAN_SCALE)
        # This stands for dividing the norm's input by the root of the hidden size.
        self._epsilon = spec.epsilon * model.hidden_size

    def sources(self) -> Iterator[WeightSource]:
        shape = self._model.vocab_size, self.table.shape[1]
        yield WeightSource(TABLE_NAME, shape, self.table, rows=self._rows)
        yield from self._projection.sources("model.")
        yield WeightSource("model.per_layer_projection_norm.weight", self._norm.shape, self._norm)

    def __call__(self, embedded: paddle.Tensor, table_rows: paddle.Tensor) -> paddle.Tensor:
        norm, layers = self._norm.value, len(self._model.layers)
        # Each layer's part is normalised by itself, as a query head is.
        projected = ops.qk_norm(self._projection(embedded), norm, norm, layers, 0, self._epsilon)
        return ops.add_shared(projected, table_rows)


class EmbeddingGate:
    """Gates one layer's embedding by the residual stream, and projects it to the hidden size."""

    checkpoint_name = "per_layer"

    def __init__(
        self, spec: LayerEmbeddingSpec, model: DecoderSpec, index: int, precision: Precision
    ) -> None:
        precision, hidden_size = precision.at_least_8_bits(), model.hidden_size
        gate = Projection("input_gate", spec.size)
        self.gate = Linear(hidden_size, [gate], precision, activation=spec.activation)
        self.projection = Linear(spec.size, [Projection("projection", hidden_size)], precision)
        self._first_column = index * spec.size
        self.floats_per_token = 4 * len(model.layers) * spec.size

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from self.gate.sources(prefix)
        yield from self.projection.sources(prefix)

    def __call__(self, x: paddle.Tensor, embeddings: paddle.Tensor) -> paddle.Tensor:
        return self.projection(ops.multiply(self.gate(x), embeddings, self._first_column))
