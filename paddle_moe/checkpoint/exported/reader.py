"""Loads an exported folder, which holds the packed matrices of a one-rank CPU decoder.

On the CPU, a matrix that a rank takes whole, or whole experts of, is mapped. Any other is unpacked
in pieces, and this rank's part is packed again with the same values.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe.checkpoint import safetensors_file
from paddle_moe.checkpoint.exported import panels
from paddle_moe.checkpoint.exported.manifest import WEIGHTS_FILE, Manifest, matrix_names
from paddle_moe.checkpoint.exported.mapping import map_file
from paddle_moe.checkpoint.exported.panels import PANEL_ROWS
from paddle_moe.checkpoint.reads import Read, note_stored_types, shard
from paddle_moe.checkpoint.stored import StoredTensor, as_matrix
from paddle_moe.config import CheckpointError, ModelFolder
from paddle_moe.decoder.spec import AttentionSpec, DecoderSpec
from paddle_moe.decoder.stack import HEAD_NAME, Decoder
from paddle_moe.decoder.weights import Matrix, Precision, WeightSource
from paddle_moe.ops.exact_formats import GROUPWISE, GroupwiseFormat, round_up
from paddle_moe.ops.native import library
from paddle_moe.parallel.ranks import Ranks

_ORDER_ALIGNMENT = 128


class _StoredMatrix:
    """A packed matrix or stack in the file. Its rows are numbered through the stack."""

    def __init__(self, tensor: StoredTensor, format: str, shape: tuple[int, ...]) -> None:
        self.tensor, self.format = tensor, format
        self.outputs, self.inputs = shape[-2:]
        size = library.cpu_packed_bytes(format, *shape[-2:])
        if tensor.dtype != "uint8":
            raise CheckpointError(f"{tensor.path}: {tensor.name} must be uint8, not {tensor.dtype}")
        tensor.expect_shape((as_matrix(shape)[0] // self.outputs, size))
        self._slots = GroupwiseFormat.parse(format).slots if format.startswith(GROUPWISE) else 0
        self._order_start = size - round_up(4 * self._slots, _ORDER_ALIGNMENT)
        self._panel_bytes = self._order_start // -(-self.outputs // PANEL_ROWS)

    def _bytes(self, matrix: int, start: int, stop: int) -> np.ndarray:
        return self.tensor.read_block(range(matrix, matrix + 1), range(start, stop))[0]

    def _slot_of_each_input(self, matrix: int) -> np.ndarray:
        order = self._bytes(matrix, self._order_start, self._order_start + 4 * self._slots)
        return np.argsort(order.copy().view(np.int32))[-self.inputs :]

    def _unpack(self, rows: range) -> Any:
        matrices, outputs = np.divmod(rows, self.outputs)
        chunks, positions, count = [], [], 0
        for matrix in np.unique(matrices).tolist():
            own = outputs[matrices == matrix]
            first, end = own[0] // PANEL_ROWS, own[-1] // PANEL_ROWS + 1
            chunks.append(self._bytes(matrix, first * self._panel_bytes, end * self._panel_bytes))
            positions.append(own + (count - first) * PANEL_ROWS)
            count += end - first
        stored = np.concatenate(chunks).reshape(count, -1)
        return panels.unpack(stored, self.format, self.inputs)[np.concatenate(positions)]

    def view(self, rows: np.ndarray, columns: range) -> StoredTensor:
        """If the matrices have input orders, these rows must all have the same."""
        encoding, read_groups = panels.encoding_of(self.format), None
        quant_type = encoding.quant_type if encoding else None
        decodes = quant_type is not None and not panels.can_split(quant_type, columns, self.inputs)
        if encoding and self._slots:
            slots = self._slot_of_each_input(rows[0] // self.outputs)
            read_groups = (slots // encoding.group).copy

        def read_block(span: range, _: range) -> Any:
            block = self._unpack(span)
            if decodes or not encoding:
                return (panels.decode(block) if decodes else block)[:, columns.start : columns.stop]
            if quant_type:
                return panels.split(block, columns)
            if read_groups:
                block = replace(block, codes=block.codes[:, slots], given_groups=read_groups())
            return block.select_columns(columns)

        return replace(
            self.tensor,
            shape=(len(rows), len(columns)),
            dtype="float32" if decodes else "uint8" if encoding else self.format,
            read_block=read_block,
            rows=rows,
            first_column=columns.start,
            encoding=None if decodes else encoding,
            read_groups=read_groups,
        )


def _own_rows(source: WeightSource) -> np.ndarray:
    return np.arange(source.shape[0]) if source.rows is None else np.asarray(source.rows, int)


def _stored_rows(source: WeightSource, stored_sources: list[WeightSource]) -> np.ndarray:
    """Where the one-rank decoder has the rows that this rank's source loads."""
    wanted = _own_rows(source)
    for stored in stored_sources:
        rows = _own_rows(stored)
        positions = np.full(source.shape[0], -1)
        positions[rows] = np.arange(len(rows))
        if (positions[wanted] >= 0).all():
            return stored.start + (
                np.arange(source.shape[1]) if source.transposed else positions[wanted]
            )
    raise AssertionError(f"a rank loads rows of {source.name} that a single rank does not")


def _stored_spec(spec: DecoderSpec, tensors: dict[str, StoredTensor]) -> DecoderSpec:
    """Repeats the corrections of `TensorNames.stored_spec`."""
    has_head = any(name.startswith(HEAD_NAME) for name in tensors)
    has_bias = any(name.endswith(".q_proj.bias") for name in tensors)
    if has_bias and all(isinstance(mixer, AttentionSpec) for mixer in spec.mixers):
        spec = spec.with_mixers(qkv_bias=True)
    return replace(spec, tied_embeddings=spec.tied_embeddings and not has_head)


def _by_parameter(decoder: Decoder) -> dict[Any, list[WeightSource]]:
    sources = defaultdict(list)
    for source in decoder.sources():
        sources[source.parameter].append(source)
    return sources


def _matrix_reads(
    matrix: Matrix,
    sources: list[WeightSource],
    stored: _StoredMatrix,
    stored_sources: list[WeightSource],
    data: np.ndarray | None,
) -> list[Read]:
    """Maps the matrix from `data`, the stored bytes, if it can, and then there are no reads."""
    by_name = defaultdict(list)
    for source in stored_sources:
        by_name[source.name].append(source)
    sources = [source for source in sources if source.rows is None or len(source.rows)]
    sources = [source for source in sources if source.columns is None or len(source.columns)]
    if not sources:
        return []
    format = matrix.precision.kept_format(stored.format)
    if data is not None and format and matrix.shape[-2:] == (stored.outputs, stored.inputs):
        first = _stored_rows(sources[0], by_name[sources[0].name])[0] // stored.outputs
        matrix.map(data[first : first + as_matrix(matrix.shape)[0] // stored.outputs], format)
        return []
    all_columns = range(stored.inputs)
    return [
        Read(
            source,
            stored.view(_stored_rows(source, by_name[source.name]), source.columns or all_columns),
        )
        for source in sources
    ]


@contextmanager
def open_exported(
    folder: ModelFolder, manifest: Manifest, spec: DecoderSpec, precision: Precision, ranks: Ranks
) -> Iterator[tuple[Decoder, list[Read]]]:
    """The decoder, with whatever can be mapped, and the reads for the rest."""
    precision, path = manifest.applied_to(precision), Path(str(folder / WEIGHTS_FILE))
    if not path.exists():
        raise CheckpointError(f"{path} is missing")
    with path.open("rb") as file:
        tensors = {tensor.name: tensor for tensor in safetensors_file.list_tensors(path, file)}
        mapped = {}
        if tensors and not precision.device.is_gpu:
            ends = np.cumsum([tensor.nbytes for tensor in tensors.values()])
            mapped = dict(zip(tensors, np.split(map_file(file)[-ends[-1] :], ends), strict=False))

        def take(name: str) -> StoredTensor:
            if name not in tensors:
                raise CheckpointError(f"{folder} lacks the tensor {name}")
            return tensors[name]

        spec = _stored_spec(spec, tensors)
        decoder, whole = Decoder(spec, precision, ranks), Decoder(spec, precision)
        names, reads = matrix_names(whole), []
        pairs = zip(_by_parameter(decoder).items(), _by_parameter(whole).items(), strict=True)
        for (parameter, sources), (stored_parameter, stored_sources) in pairs:
            if not isinstance(parameter, Matrix):
                for source in sources:
                    take(source.name).expect_shape(source.shape)
                    reads.append(Read(source, shard(take(source.name), source)))
                continue
            # The stored formats decide, whatever the rule for a quant_type has become since.
            parameter.precision = parameter.precision.unquantized()
            tensor = take(names[stored_parameter])
            stored = _StoredMatrix(tensor, manifest.format_of(tensor.name), stored_parameter.shape)
            data = mapped[tensor.name].reshape(tensor.shape) if mapped else None
            reads += _matrix_reads(parameter, sources, stored, stored_sources, data)
        yield decoder, note_stored_types(reads)
