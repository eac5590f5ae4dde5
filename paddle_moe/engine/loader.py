"""From a checkpoint folder to a decoder with its weights."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from paddle_moe import host
from paddle_moe.checkpoint.config import CheckpointError, Config
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.engine.tensor_names import TensorNames
from paddle_moe.layers.decoder import HEAD_NAME, Decoder
from paddle_moe.layers.spec import DecoderSpec
from paddle_moe.layers.weights import Matrix, Precision, Source
from paddle_moe.parallel.ranks import Ranks

# A step's activations and the start of a cache.
_WORKING_BYTES = 256 << 20


def _match(decoder: Decoder, names: TensorNames, folder: Path) -> list[tuple[Source, StoredTensor]]:
    """What to read, in file order, if the checkpoint holds just what the model needs."""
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


def _shard(tensor: StoredTensor, source: Source) -> StoredTensor:
    if source.rows is not None:
        tensor = tensor.select(source.rows)
    return tensor if source.columns is None else tensor.select_columns(source.columns)


def load_decoder(
    folder: Path, spec: DecoderSpec, precision: Precision, progress: bool, ranks: Ranks
) -> Decoder:
    with open_tensors(folder) as stored:
        names = TensorNames(stored, spec, Config.read(folder / "config.json").get("model_type"))
        # A stored head is used even if the config ties it, as transformers does.
        decoder = Decoder(
            replace(spec, tied_embeddings=spec.tied_embeddings and HEAD_NAME not in names.tensors),
            precision,
            ranks,
        )
        reads = _match(decoder, names, folder)

        for source, tensor in reads:
            if isinstance(source.parameter, Matrix):
                source.parameter.stored_types.add(tensor.dtype)
        reads = [(source, tensor) for source, tensor in reads if tensor.nbytes]
        device = precision.device
        can_shrink = not (precision.quant_type or device.is_gpu)
        advice = "; quant_type a8w8 takes about one byte a weight" if can_shrink else ""
        host.require_memory(
            decoder.nbytes + _WORKING_BYTES, ranks.free_memory(device), "the model", advice
        )
        # All are reserved before any is written, so that neighbours can share a huge page.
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
                for start, piece in (
                    [(0, tensor.read().T)] if source.transposed else tensor.pieces()
                ):
                    source.parameter.write_rows(piece, source.start + start)
                    bar.update(piece.nbytes)
    return decoder
