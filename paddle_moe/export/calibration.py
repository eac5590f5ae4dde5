"""Quantises a model one sublayer at a time, while running it on a calibration text."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from paddle_moe import ops
from paddle_moe.checkpoint.loader import OpenCheckpoint
from paddle_moe.checkpoint.reads import Read, plan_reads
from paddle_moe.decoder.feed_forward import Mlp, Moe
from paddle_moe.decoder.layer_embeddings import EmbeddingGate
from paddle_moe.decoder.plan import NO_SLOT, LayerCache, Selection, StateSlots, StepPlan
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.sublayers import Mixer, Sublayer
from paddle_moe.decoder.weights import Matrix, Vector
from paddle_moe.export.feedback import Samples, plan_rounding
from paddle_moe.formats import FOUR_BIT_QUANT_TYPES, HADAMARD_QUANT_TYPES
from paddle_moe.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

_WINDOW_TOKENS = 512
_BATCH_WINDOWS = 4
# A shorter text is most likely the wrong file.
_MIN_TOKENS = 128

# What a matrix was multiplied with, in all batches: x, and for experts the weights and ids too.
Observed = list[np.ndarray]


def choose_windows(text: str, tokenizer: Tokenizer, tokens: int, context: int) -> np.ndarray:
    """About `tokens` token ids, as windows that are spread evenly over the text."""
    length = min(_WINDOW_TOKENS, context, tokens)
    count = max(tokens // length, 1)
    # Only as much of a huge text is tokenised as the windows can need.
    share = -(-len(text) // count)
    kept = min(share, MAX_CHARACTERS_PER_TOKEN * length)
    sampled = "".join(text[start : start + kept] for start in range(0, len(text), share or 1))
    ids = tokenizer.encode(sampled, add_special_tokens=False)
    if len(ids) < _MIN_TOKENS:
        raise ValueError(f"calibration needs {_MIN_TOKENS} tokens or more; the text has {len(ids)}")
    length = min(length, len(ids))
    starts = np.linspace(0, len(ids) - length, min(count, len(ids) // length), dtype=int)
    windows = [tokenizer.add_special_tokens(ids[start : start + length]) for start in starts]
    return np.array(windows, np.int32)[:, :length]


class _SeenEnough(Exception):
    """Ends a sublayer's run, once the input of the matrix of interest is known."""


class _Model:
    """A decoder with one sublayer loaded at a time, and its residual stream before that one."""

    def __init__(self, decoder: Decoder, reads: list[Read], windows: np.ndarray) -> None:
        self.decoder, self._tensor = decoder, decoder.precision.device.tensor
        self.reads: dict[Matrix | Vector, list[Read]] = defaultdict(list)
        for read in reads:
            self.reads[read.source.parameter].append(read)
        self._batches = np.split(windows, range(_BATCH_WINDOWS, len(windows), _BATCH_WINDOWS))
        self._selections = [Selection() for _ in self._batches]
        self.embedding = [source.parameter for source in decoder.embedding_sources()]
        for parameter in self.embedding:
            self.load(parameter)
        embedded = [decoder.embed(self._tensor(ids.ravel())) for ids in self._batches]
        self.residuals, self._layer_embeddings = map(list, zip(*embedded, strict=True))
        # The caches of the layers that later ones read, for each batch.
        self._shared_caches: dict[int, dict[int, LayerCache]] = {
            each.cache_layer: {}
            for each in decoder.sublayers
            if each.cache_layer != each.layer_index
        }

    def load(self, parameter: Matrix | Vector) -> None:
        parameter.allocate()
        for read in self.reads[parameter]:
            read.load()

    def residual(self) -> np.ndarray:
        return np.concatenate([np.from_dlpack(batch) for batch in self.residuals])

    def _mix(self, mixer: Mixer, x: Any, batch: int, cache_layer: int) -> Any:
        windows, length = self._batches[batch].shape
        blocks = -(-length // ops.CACHE_BLOCK_TOKENS)
        positions, starts, lengths, table = (
            self._tensor(array.astype(np.int32))
            for array in (
                np.tile(np.arange(length), windows),
                np.arange(windows + 1) * length,
                np.full(windows, length),
                np.arange(windows * blocks).reshape(windows, blocks),
            )
        )
        plan = StepPlan(None, positions, starts, lengths, {mixer.cache.kind: table}, None)
        plan = plan._replace(selection=self._selections[batch])
        if mixer.cache.kind.recurrent:
            unused = (np.full(size, NO_SLOT, np.int32) for size in (windows, windows * length))
            plan = plan._replace(state_slots=StateSlots(*map(self._tensor, unused)))
            shapes = [(1, *shape) for shape in mixer.cache.shapes]
        else:
            shapes = [
                (windows * blocks, heads, ops.CACHE_BLOCK_TOKENS, width)
                for heads, width in mixer.cache.shapes
            ]
        cache: LayerCache = [self._tensor(np.zeros(shape, np.float32)) for shape in shapes]
        if cache_layer in self._shared_caches:
            cache = self._shared_caches[cache_layer].setdefault(batch, cache)
        return mixer(x, plan, self.decoder.rope_tables(positions).get(mixer.spec.rope), cache)

    def _advanced(self, sublayer: Sublayer, batch: int) -> Any:
        """A batch's residual stream after the sublayer."""
        module, residual = sublayer.module, self.residuals[batch]
        x = sublayer.norm(residual)
        if isinstance(module, Mixer):
            x = self._mix(module, x, batch, sublayer.cache_layer)
        elif isinstance(module, EmbeddingGate):
            x = module(x, self._layer_embeddings[batch])
        else:
            x = module(x)
        return (residual + sublayer.residual_scale * sublayer.finish(x)) * sublayer.sum_scale

    def run(
        self, sublayer: Sublayer, observed: list[Matrix], *, advance: bool = False
    ) -> dict[Matrix, Observed]:
        """Returns the inputs of the observed matrices. With `advance`, moves past the sublayer."""
        seen: dict[Matrix, list[Observed]] = defaultdict(list)

        def observe(matrix: Matrix, *inputs: Any) -> None:
            seen[matrix].append([np.from_dlpack(tensor) for tensor in inputs])
            if not advance:
                raise _SeenEnough

        for matrix in observed:
            matrix.observer = observe
        for batch in range(len(self._batches)):
            with suppress(_SeenEnough):
                self.residuals[batch] = self._advanced(sublayer, batch)
        for matrix in observed:
            matrix.observer = None
        return {m: list(map(np.concatenate, zip(*seen.pop(m), strict=True))) for m in list(seen)}


def _expert_samples(moe: Moe, inputs: Observed, is_down: bool) -> Iterator[Samples]:
    """Each expert's own tokens, which count by their routing weights."""
    (x, weights, expert_ids), spec, tensor = inputs, moe.spec, moe.down.precision.device.tensor
    for expert in range(spec.num_experts):
        tokens, choices = np.nonzero(expert_ids == expert)
        rows = x[tokens]
        if is_down:
            offsets = len(tokens) * (np.arange(spec.num_experts + 1) > expert).astype(np.int32)
            rows = ops.grouped_matmul(
                tensor(rows),
                moe.gate_up.value,
                tensor(offsets),
                bias=moe.gate_up_bias and moe.gate_up_bias.value,
                **moe.activation,
            ).numpy()
        rows *= weights[tokens, choices, None]
        yield Samples(rows)


def _load_calibrated(matrix: Matrix, reads: list[Read], all_samples: Iterable[Samples]) -> None:
    """There are samples for each matrix of a stack."""
    tensor, outputs = matrix.precision.device.tensor, matrix.shape[-2]
    reads = sorted(reads, key=lambda read: read.source.start)
    by_index = itertools.groupby(reads, lambda read: read.source.start // outputs)
    for (index, own), samples in zip(by_index, all_samples, strict=True):
        weight = np.concatenate([read.tensor.read() for read in own], dtype=np.float32)
        weight, feedback = plan_rounding(weight, samples, matrix.format in HADAMARD_QUANT_TYPES)
        matrix.value.write_rows(
            tensor(weight), index * outputs, feedback=None if feedback is None else tensor(feedback)
        )


def _parameters(sublayer: Sublayer) -> list[Matrix | Vector]:
    """In an order in which each matrix's input depends only on earlier ones."""
    return list(dict.fromkeys(source.parameter for source in sublayer.sources()))


def _output_matrix(sublayer: Sublayer) -> Matrix | None:
    """The matrix that alone makes what the module adds to the residual stream."""
    module = sublayer.module
    if isinstance(module, Moe | EmbeddingGate) or sublayer.output_norm:
        return None
    return (module.down if isinstance(module, Mlp) else module.o_proj).weight


def _four_bit_matrices(sublayer: Sublayer) -> list[Matrix]:
    matrices = (each for each in _parameters(sublayer) if isinstance(each, Matrix))
    return [matrix for matrix in matrices if matrix.format in FOUR_BIT_QUANT_TYPES]


def _is_stack(matrix: Matrix) -> bool:
    return len(matrix.shape) == 3


def _original_inputs(original: _Model, sublayer: Sublayer, index: int) -> dict[Matrix, np.ndarray]:
    """Runs the original's sublayer, and returns its inputs to each dense 4-bit matrix."""
    exact = original.decoder.sublayers[index]
    twins: dict[Any, Any] = dict(zip(_parameters(sublayer), _parameters(exact), strict=True))
    dense = [matrix for matrix in _four_bit_matrices(sublayer) if not _is_stack(matrix)]
    for twin in twins.values():
        original.load(twin)
    seen = original.run(exact, [twins[matrix] for matrix in dense], advance=True)
    for twin in twins.values():
        twin.free()
    return {matrix: seen[twins[matrix]][0] for matrix in dense}


def _calibrate_sublayer(quantized: _Model, original: _Model | None, index: int) -> None:
    sublayer = quantized.decoder.sublayers[index]
    module, expected, residual_error = sublayer.module, {}, None
    if original:
        residual_error = (original.residual() - quantized.residual()) / sublayer.residual_scale
        expected = _original_inputs(original, sublayer, index)
    for parameter in _parameters(sublayer):
        quantized.load(parameter)
    # MLA's per-head matrices are in neither branch, and keep their plain rounding.
    for matrix in _four_bit_matrices(sublayer):
        if matrix in expected:
            [x] = quantized.run(sublayer, [matrix])[matrix]
            error = residual_error if matrix is _output_matrix(sublayer) else None
            _load_calibrated(
                matrix, quantized.reads[matrix], [Samples(x, expected.pop(matrix), error)]
            )
        elif isinstance(module, Moe):
            # The experts' two matrices are one op, whose inputs the first one observes.
            inputs = quantized.run(sublayer, [module.gate_up])[module.gate_up]
            samples = _expert_samples(module, inputs, matrix is module.down)
            _load_calibrated(matrix, quantized.reads[matrix], samples)
    quantized.run(sublayer, [], advance=True)


def calibrated_matrices(checkpoint: OpenCheckpoint, windows: np.ndarray) -> Iterator[Matrix]:
    """Yields each matrix once it is loaded, and frees it afterwards."""
    decoder, original = checkpoint.decoder, None
    four_bit = itertools.chain(*map(_four_bit_matrices, decoder.sublayers))
    if not all(map(_is_stack, four_bit)):  # only dense matrices are refitted to the original
        exact = Decoder(decoder.spec, decoder.precision.exact())
        original = _Model(exact, plan_reads(exact, checkpoint.tensors), windows)
        for parameter in original.embedding:
            parameter.free()
    quantized = _Model(decoder, checkpoint.reads, windows)

    def finished(*parameters: Matrix | Vector) -> Iterator[Matrix]:
        for matrix in parameters:
            if isinstance(matrix, Matrix):
                yield matrix
                matrix.free()

    yield from finished(*quantized.embedding)
    for index, sublayer in enumerate(decoder.sublayers):
        _calibrate_sublayer(quantized, original, index)
        yield from finished(*_parameters(sublayer))
    if decoder.head is not decoder.embedding:
        quantized.load(decoder.head)
        yield from finished(decoder.head)
