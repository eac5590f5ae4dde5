"""From a checkpoint to a decoder with its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

from paddle_moe.checkpoint.equalize import equalize
from paddle_moe.checkpoint.exported.manifest import Manifest
from paddle_moe.checkpoint.exported.reader import open_exported
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.quantized.methods import join_quantized
from paddle_moe.checkpoint.reads import Read, add_offsets, check_tensors, plan_reads
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.checkpoint.tensor_names import TensorNames
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.checkpoint.zoo import read_config
from paddle_moe.config import ModelFolder
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Precision
from paddle_moe.parallel.ranks import Ranks


class OpenCheckpoint(NamedTuple):
    decoder: Decoder
    """Its parameters have their formats, and no memory yet."""
    reads: list[Read]
    tensors: dict[str, StoredTensor]
    """The whole tensors that the reads are parts of, by the decoder's names."""


@contextmanager
def open_checkpoint(
    folder: ModelFolder, spec: DecoderSpec, precision: Precision, ranks: Ranks
) -> Iterator[OpenCheckpoint]:
    config = read_config(folder)
    if manifest := Manifest.read(config):
        with open_exported(folder, manifest, spec, precision, ranks) as (decoder, reads):
            yield OpenCheckpoint(decoder, reads, {})
        return
    with open_tensors(folder) as stored:
        names = TensorNames(join_quantized(stored, config), spec, config)
        decoder = Decoder(names.stored_spec(), precision, ranks)
        check_tensors(decoder, names, folder)
        tensors = add_offsets(decoder, names.tensors)
        if precision.quant_type:
            tensors = equalize(tensors, decoder.spec)
        yield OpenCheckpoint(decoder, plan_reads(decoder, tensors), tensors)


def byte_progress(description: str, total: int, shown: bool) -> tqdm:
    return tqdm(
        desc=description, total=total, unit="B", unit_scale=True, leave=False, disable=not shown
    )


def load_decoder(
    folder: ModelFolder, spec: DecoderSpec, precision: Precision, progress: bool, ranks: Ranks
) -> Decoder:
    with open_checkpoint(folder, spec, precision, ranks) as (decoder, reads, _):
        device = precision.device
        unmapped = [parameter for parameter in decoder.parameters() if not parameter.is_mapped]
        footprint = Footprint(
            read_config(folder), precision.quant_type, precision.dtype, ranks.layout
        )
        needed = sum(parameter.nbytes for parameter in unmapped)
        footprint.require(needed, ranks.free_memory(device), device.is_gpu)
        # All are allocated before any is written, so that neighbours can share a huge page.
        for parameter in unmapped:
            parameter.allocate()
        with byte_progress("loading", sum(read.tensor.nbytes for read in reads), progress) as bar:
            for read in reads:
                read.load()
                bar.update(read.tensor.nbytes)
    return decoder
