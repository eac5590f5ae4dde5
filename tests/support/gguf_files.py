"""Writes tiny GGUF files in the layout of llama.cpp's converter, with the gguf package."""

from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from tokenizers import pre_tokenizers

from tests.support import gguf_metadata, gguf_tensors, tiny_models

# The tiny models' tokenizer, and two merges, because a GGUF file cannot have none.
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *("<s>", "</s>", "<turn>", "qq", "zz"),
    ],
    "tokenizer.ggml.token_type": [1] * 256 + [int(TokenType.CONTROL)] * 3 + [1] * 2,
    "tokenizer.ggml.merges": ["q q", "z z"],
    "tokenizer.ggml.bos_token_id": tiny_models.BOS,
    "tokenizer.ggml.eos_token_id": tiny_models.EOS,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": tiny_models.CHAT_TEMPLATE,
}


class Blocks(NamedTuple):
    data: np.ndarray
    kind: GGMLQuantizationType

    def values(self):
        return gguf.dequantize(self.data, self.kind)


@cache
def _block_pool(kind, lowest, highest):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    pool = np.random.default_rng(int(kind)).integers(256, size=(4000, size), dtype=np.uint8)
    if kind == GGMLQuantizationType.NVFP4:  # its unsigned scales have a NaN that gguf reads as 0
        pool[:, :4] %= 127 if highest > 1 else 24
    if kind == GGMLQuantizationType.MXFP4:  # likewise for the last exponent
        pool[:, 0] %= 255
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(axis=1)
    return pool[(lowest <= largest) & (largest <= highest)]


def random_blocks(type_name, shape, seed=0, largest=(0, 1e38)):
    """Random bytes. Each block's largest magnitude is in the range `largest`."""
    kind = GGMLQuantizationType[type_name]
    pool, counts = _block_pool(kind, *largest), shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]
    chosen = np.random.default_rng(seed).integers(len(pool), size=(*shape[:-1], counts))
    return Blocks(pool[chosen].reshape(*shape[:-1], -1), kind)


def convert(name, changes=None):
    """The metadata and the tensors of a tiny model, whose config may be changed."""
    config = tiny_models.CONFIGS[name] | (changes or {})
    tensors = gguf_tensors.tensors(tiny_models.weights(name, changes), config)
    return gguf_metadata.metadata(config) | VOCABULARY, tensors


def write(path, metadata, tensors, tensors_per_part=0):
    """A value of None is left out. Returns the path, or that of the first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {key: value for key, value in metadata.items() if value is not None}
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    if alignment := metadata.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if isinstance(values, Blocks):
            writer.add_tensor(name, values.data, raw_dtype=values.kind)
        elif values is not None and values.dtype == "bfloat16":
            data = np.ascontiguousarray(values).view(np.uint8)
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType.BF16)
        elif values is not None:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
