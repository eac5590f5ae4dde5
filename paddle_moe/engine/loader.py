"""From a checkpoint folder to a decoder with its weights."""

import importlib
import pkgutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from paddle_moe import host
from paddle_moe.checkpoint.config import CheckpointError, Config
from paddle_moe.checkpoint.tensors import StoredTensor, open_tensors
from paddle_moe.layers.decoder import EMBEDDING_NAME, HEAD_NAME, Decoder
from paddle_moe.layers.spec import DecoderSpec
from paddle_moe.layers.weights import Matrix, Precision, Source, Vector

_ZOO = "paddle_moe.models"
# Old Llama checkpoints store what the config already says.
_IGNORED_SUFFIX = ".rotary_emb.inv_freq"
# A step's activations and the start of a cache.
_WORKING_BYTES = 256 << 20


def read_spec(folder: Path) -> DecoderSpec:
    config = Config.read(folder / "config.json")
    families = [
        module.name for module in pkgutil.iter_modules(importlib.import_module(_ZOO).__path__)
    ]
    family = importlib.import_module(f"{_ZOO}.{config.choice('model_type', families)}")
    if "quantization_config" in config:
        method = config.section("quantization_config").get("quant_method", "unnamed")
        raise config.refuse(
            "quantization_config",
            f"(method {method!r}) is not supported; load the unquantised model, with quant_type",
        )
    return family.describe(config)


def _by_stack_name(stored: dict[str, StoredTensor], spec: DecoderSpec) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        for old, new in spec.renames.items():
            name = name.replace(old, new)
        if name in tensors:
            raise CheckpointError(
                f"{tensor.path}: {tensor.name} and {tensors[name].name} are the same weight"
            )
        if not name.endswith(_IGNORED_SUFFIX):
            tensors[name] = tensor
    if spec.tied_embeddings and HEAD_NAME in tensors and EMBEDDING_NAME not in tensors:
        tensors[EMBEDDING_NAME] = tensors.pop(HEAD_NAME)
    return tensors


def _match(
    decoder: Decoder, tensors: dict[str, StoredTensor], folder: Path
) -> dict[str, list[Source]]:
    """What each tensor fills, once the checkpoint is seen to hold exactly what the model needs."""
    sources = defaultdict(list)
    for source in decoder.sources():
        if source.name not in tensors:
            name = source.name
            for old, new in reversed(decoder.spec.renames.items()):
                name = name.replace(new, old)
            raise CheckpointError(f"{folder} lacks the tensor {name}")
        tensor = tensors[source.name]
        if tensor.shape != source.shape:
            raise CheckpointError(
                f"{tensor.path}: {tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(source.shape)}"
            )
        sources[source.name].append(source)
    for name, tensor in tensors.items():
        if name not in sources:
            raise CheckpointError(
                f"{tensor.path}: {tensor.name} has no place in the model of config.json"
            )
    return sources


def load_decoder(folder: Path, spec: DecoderSpec, precision: Precision, progress: bool) -> Decoder:
    with open_tensors(folder) as stored:
        tensors = _by_stack_name(stored, spec)
        # A stored head is used even if the config ties it, as transformers does.
        decoder = Decoder(
            replace(spec, tied_embeddings=spec.tied_embeddings and HEAD_NAME not in tensors),
            precision,
        )
        sources = _match(decoder, tensors, folder)

        stored_types: dict[Matrix | Vector, set[str]] = defaultdict(set)
        for name, tensor in tensors.items():
            for source in sources[name]:
                stored_types[source.parameter].add(tensor.dtype)
        needed = sum(parameter.nbytes(types) for parameter, types in stored_types.items())
        device = precision.device
        can_shrink = not (precision.quant_type or device.is_gpu)
        advice = "; quant_type a8w8 takes about one byte a weight" if can_shrink else ""
        host.require_memory(needed + _WORKING_BYTES, device.free_memory(), "the model", advice)
        # All are reserved before any is written, so that neighbours can share a huge page.
        for parameter, types in stored_types.items():
            parameter.allocate(types)

        total = sum(tensor.nbytes for tensor in tensors.values())
        with tqdm(
            desc="loading",
            total=total,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if progress else True,
        ) as bar:
            for name, tensor in tensors.items():
                for start, piece in tensor.pieces():
                    for source in sources[name]:
                        source.parameter.weight_loader(piece, source.start + start)
                    bar.update(piece.nbytes)
    return decoder
