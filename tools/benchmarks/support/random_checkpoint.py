"""Checkpoints of real shapes with random weights, for measuring speed and memory."""

import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from paddle_moe.checkpoint.quantized.scaled import MXFP4_GROUP
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import Config
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Precision
from paddle_moe.ops.device import Device

# The pool's size is prime, so that a tensor tiled from the pool never repeats a row.
_POOL_VALUES = 16_777_259
_TENSORS_IN_A_SHARD = 24
# A scale of 2^-8 makes random FP4 codes as large as the other weights.
_MXFP4_EXPONENT = 127 - 8

Shapes = dict[str, tuple[int, ...]]


def _with_mxfp4_experts(shapes: Shapes, num_experts: int) -> Shapes:
    """Stacks the experts' matrices, as codes and scales, as gpt-oss ships them."""
    stored = {}
    for name, shape in shapes.items():
        if not (match := re.fullmatch(r"(.*\.experts\.)\d+\.(\w+)\.weight", name)):
            stored[name] = shape
            continue
        stack, parts = ("down_proj", 1) if match[2] == "down_proj" else ("gate_up_proj", 2)
        groups = num_experts, parts * shape[0], shape[1] // MXFP4_GROUP
        stored[f"{match[1]}{stack}_blocks"] = *groups, MXFP4_GROUP // 2
        stored[f"{match[1]}{stack}_scales"] = groups
    return stored


def write(config: dict[str, Any], dtype: str, folder: Path) -> Path:
    decoder = Decoder(describe(Config(config, "the config")), Precision(Device.named("cpu")))
    shapes = {source.name: source.shape for source in decoder.sources()}
    if config.get("quantization_config") == {"quant_method": "mxfp4"}:
        shapes = _with_mxfp4_experts(shapes, config["num_local_experts"])
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(_POOL_VALUES, np.float32)
    small, large = (pool * 0.01).astype(dtype), pool.astype(dtype)

    def values(name: str) -> np.ndarray:
        shape = shapes[name]
        if name.endswith("_blocks"):
            return rng.integers(256, size=shape, dtype=np.uint8)
        if name.endswith("_scales"):
            return np.full(shape, _MXFP4_EXPONENT, np.uint8)
        if "norm" in name:
            return np.ones(shape, dtype)
        # Large embeddings keep tokens apart, so that they go to different experts.
        source, count = large if "embed" in name else small, math.prod(shape)
        first = rng.integers(max(_POOL_VALUES - count, 1))
        return np.resize(source[first : first + count], shape)

    folder.mkdir(parents=True, exist_ok=True)
    files = {name: f"{i // _TENSORS_IN_A_SHARD}.safetensors" for i, name in enumerate(shapes)}
    for file, names in itertools.groupby(files, files.get):
        save_file({name: values(name) for name in names}, folder / str(file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
