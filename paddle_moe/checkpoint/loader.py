"""From a checkpoint folder to a decoder with its weights."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.quantized.methods import is_zero_bias, join_quantized
from paddle_moe.checkpoint.stored import StoredTensor, quantized_tensor
from paddle_moe.checkpoint.tensor_names import TensorNames
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.checkpoint.zoo import read_config
from paddle_moe.config import CheckpointError, ModelFolder
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.stack import EMBEDDING_NAME, Decoder
from paddle_moe.decoder.weights import Matrix, Precision, WeightSource
from paddle_moe.ops.exact_formats import QuantizedPart
from paddle_moe.ops.quantized_rows import QuantizedRows
from paddle_moe.parallel.ranks import Ranks


def _match(
    decoder: Decoder, names: TensorNames, folder: ModelFolder
) -> list[tuple[WeightSource, StoredTensor]]:
    """Pairs each source with its tensor, in file order. A missing or extra tensor is refused."""
    sources = defaultdict(list)
    for source in decoder.sources():
        if source.name not in names.tensors:
            raise CheckpointError(f"{folder} lacks the tensor {names.stored_name(source.name)}")
        names.tensors[source.name].expect_shape(source.shape)
        sources[source.name].append(source)
    for name, tensor in names.tensors.items():
        if name not in sources and not is_zero_bias(tensor):
            raise CheckpointError(
                f"{tensor.path}: {tensor.name} has no place in the model of config.json"
            )
    return [
        (source, _shard(tensor, source))
        for name, tensor in names.tensors.items()
        for source in sources[name]
    ]


def _shard(tensor: StoredTensor, source: WeightSource) -> StoredTensor:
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
    return part if can_look_up or source.name != EMBEDDING_NAME else "float32"


def _load(source: WeightSource, tensor: StoredTensor, advance: Callable[[int], object]) -> None:
    for start, piece in tensor.pieces():
        source.parameter.write_rows(piece, source.start + start)
        advance(piece.nbytes)


def load_decoder(
    folder: ModelFolder, spec: DecoderSpec, precision: Precision, progress: bool, ranks: Ranks
) -> Decoder:
    with open_tensors(folder) as stored:
        config = read_config(folder)
        names = TensorNames(join_quantized(stored, config), spec, config)
        decoder = Decoder(names.stored_spec(), precision, ranks)
        reads = _match(decoder, names, folder)

        for source, tensor in reads:
            if isinstance(source.parameter, Matrix) and (tensor.nbytes or not tensor.encoding):
                source.parameter.stored_types.add(_stored_type(source, tensor))
        reads = [(source, tensor) for source, tensor in reads if tensor.nbytes]
        device = precision.device
        footprint = Footprint(config, precision.quant_type, precision.dtype, ranks.layout)
        footprint.require(decoder.nbytes, ranks.free_memory(device), device.is_gpu)
        # All are allocated before any is written, so that neighbours can share a huge page.
        for parameter in decoder.parameters():
            parameter.allocate()

        with tqdm(
            desc="loading",
            total=sum(tensor.nbytes for _, tensor in reads),
            unit="B",
            unit_scale=True,
            leave=False,
            disable=not progress,
        ) as bar:
            for source, tensor in reads:
                _load(source, tensor, bar.update)
    return decoder
