"""From a checkpoint folder to a decoder with its weights."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.fp8 import attach_scales
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.checkpoint.tensor_names import TensorNames
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.stack import EMBEDDING_NAME, Decoder
from paddle_moe.decoder.weights import Fp8Rows, Matrix, Precision, WeightSource, inputs_per_scale
from paddle_moe.formats import FP8_FORMATS
from paddle_moe.parallel.ranks import Ranks


def _match(
    decoder: Decoder, names: TensorNames, folder: Path
) -> list[tuple[WeightSource, StoredTensor]]:
    """Pairs each source with its tensor, in file order. A missing or extra tensor is refused."""
    sources = defaultdict(list)
    for source in decoder.sources():
        if source.name not in names.tensors:
            raise CheckpointError(f"{folder} lacks the tensor {names.stored_name(source.name)}")
        names.tensors[source.name].expect_shape(source.shape)
        sources[source.name].append(source)
    for name, tensor in names.tensors.items():
        if name not in sources:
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
    return tensor if source.columns is None else tensor.select_columns(source.columns)


def _stored_type(source: WeightSource, tensor: StoredTensor) -> str:
    """The tensor's dtype, or for FP8 the packed format that holds it exactly, or else float32."""
    if not tensor.block_scales:
        return tensor.dtype
    group = inputs_per_scale(tensor.scale_indices()[not source.transposed])
    return "float32" if source.name == EMBEDDING_NAME else FP8_FORMATS.get(group, "float32")


def _load(source: WeightSource, tensor: StoredTensor, advance: Callable[[int], object]) -> None:
    pieces = [(0, tensor.read().T)] if source.transposed else tensor.pieces()
    if not tensor.block_scales:
        for start, piece in pieces:
            source.parameter.write_rows(piece, source.start + start)
            advance(piece.nbytes)
        return
    assert isinstance(source.parameter, Matrix)
    table, (rows, columns) = tensor.block_scales.table.read(), tensor.scale_indices()
    table = table.reshape(-1, table.shape[-1]).astype(np.float32)
    if source.transposed:
        table, rows, columns = table.T, columns, rows
    for start, piece in pieces:
        scaled = Fp8Rows(piece.view(np.uint8), table[rows[start : start + len(piece)]], columns)
        source.parameter.write_fp8_rows(scaled, source.start + start)
        advance(piece.nbytes)


def load_decoder(
    folder: Path, spec: DecoderSpec, precision: Precision, progress: bool, ranks: Ranks
) -> Decoder:
    with open_tensors(folder) as stored:
        config = Config.read(folder / "config.json")
        names = TensorNames(attach_scales(stored, config), spec, config)
        decoder = Decoder(names.stored_spec(), precision, ranks)
        reads = _match(decoder, names, folder)

        for source, tensor in reads:
            if isinstance(source.parameter, Matrix):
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
