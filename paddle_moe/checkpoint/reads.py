"""Plans a load: which part of which stored tensor fills each of a rank's parameters."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from paddle_moe.checkpoint.quantized.methods import is_zero_bias
from paddle_moe.checkpoint.stored import StoredTensor, quantized_tensor
from paddle_moe.checkpoint.tensor_names import TensorNames
from paddle_moe.config import CheckpointError, ModelFolder
from paddle_moe.decoder.stack import TABLE_NAMES, Decoder
from paddle_moe.decoder.weights import Matrix, WeightSource
from paddle_moe.ops.exact_formats import QuantizedPart
from paddle_moe.ops.quantized_rows import QuantizedRows


class Read(NamedTuple):
    source: WeightSource
    tensor: StoredTensor
    """Just the rows and columns that the source's parameter takes."""

    def load(self) -> None:
        for start, piece in self.tensor.pieces():
            self.source.parameter.write_rows(piece, self.source.start + start)


def check_tensors(decoder: Decoder, names: TensorNames, folder: ModelFolder) -> None:
    """Refuses a tensor that is missing, misshapen or left over."""
    used = set()
    for source in decoder.sources():
        if source.name not in names.tensors:
            raise CheckpointError(f"{folder} lacks the tensor {names.stored_name(source.name)}")
        names.tensors[source.name].expect_shape(source.shape)
        used.add(source.name)
    for name, tensor in names.tensors.items():
        if name not in used and not is_zero_bias(tensor):
            raise CheckpointError(
                f"{tensor.path}: {tensor.name} has no place in the model of config.json"
            )


def add_offsets(decoder: Decoder, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors with each source's offset added, in float32."""

    def shifted(tensor: StoredTensor, offset: float) -> StoredTensor:
        def read_block(rows: range, _: range) -> np.ndarray:
            return tensor.select(rows).read().astype(np.float32)[:, None] + offset

        return StoredTensor(tensor.name, tensor.path, tensor.shape, "float32", read_block)

    with_offset = (source for source in decoder.sources() if source.offset)
    return tensors | {each.name: shifted(tensors[each.name], each.offset) for each in with_offset}


def plan_reads(decoder: Decoder, tensors: dict[str, StoredTensor]) -> list[Read]:
    """The reads, in file order. This also settles the format of each matrix."""
    sources = defaultdict(list)
    for source in decoder.sources():
        sources[source.name].append(source)
    return note_stored_types(
        Read(source, shard(tensor, source))
        for name, tensor in tensors.items()
        for source in sources[name]
    )


def note_stored_types(reads: Iterable[Read]) -> list[Read]:
    """Tells each matrix what it will load, and returns the reads that are not empty."""
    kept = []
    for read in reads:
        source, tensor = read
        if isinstance(source.parameter, Matrix) and (tensor.nbytes or not tensor.encoding):
            source.parameter.stored_types.add(_stored_type(source, tensor))
        if tensor.nbytes:
            kept.append(read)
    return kept


def shard(tensor: StoredTensor, source: WeightSource) -> StoredTensor:
    if source.rows is not None:
        tensor = tensor.select(source.rows)
    if source.columns is not None:
        tensor = tensor.select_columns(source.columns)
    return _transposed(tensor) if source.transposed else tensor


def _transposed(tensor: StoredTensor) -> StoredTensor:
    """The transpose of a small view. It stays quantised if its scales cover square blocks."""
    encoding, shape = tensor.encoding, tensor.shape[::-1]
    if not encoding or encoding.rows_per_scale == 1:

        def read_block(rows: range, _: range) -> np.ndarray:
            return tensor.read().T[rows.start : rows.stop]

        dtype = "float32" if encoding else tensor.dtype
        return StoredTensor(tensor.name, tensor.path, shape, dtype, read_block)
    blocks = np.asarray(tensor.rows) // encoding.rows_per_scale
    _, first_rows, groups = np.unique(blocks, return_index=True, return_inverse=True)

    def read_rows(rows: range) -> QuantizedRows:
        pieces = [piece for _, piece in tensor.pieces()]
        codes = np.concatenate([piece.codes for piece in pieces])
        scales = np.concatenate([piece.scales for piece in pieces])[first_rows]
        whole = QuantizedRows(encoding, codes.T, scales.T[tensor.column_groups()])
        return whole[rows.start : rows.stop]

    return quantized_tensor(tensor.name, tensor.path, shape, encoding, read_rows, lambda: groups)


def _stored_type(source: WeightSource, tensor: StoredTensor) -> str | QuantizedPart:
    if not tensor.encoding:
        return tensor.dtype
    matrix = source.start // source.parameter.shape[-2]
    part = QuantizedPart.of(tensor.encoding, tensor.column_groups(), matrix)
    can_look_up = tensor.encoding.levels != "e4m3" and not part.order
    return part if can_look_up or source.name not in TABLE_NAMES else "float32"
