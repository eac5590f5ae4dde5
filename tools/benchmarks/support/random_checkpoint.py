"""Checkpoints of real shapes with random weights, for measuring speed and memory."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import Config
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Precision
from paddle_moe.ops.device import Device

# The pool's size is prime, so that a tensor tiled from the pool never repeats a row.
_POOL_VALUES = 16_777_259
_TENSORS_IN_A_SHARD = 24


def write(config: dict[str, Any], dtype: str, folder: Path) -> Path:
    decoder = Decoder(describe(Config(config, "the config")), Precision(Device.named("cpu")))
    shapes = {source.name: source.shape for source in decoder.sources()}
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(_POOL_VALUES, np.float32)
    small, large = (pool * 0.01).astype(dtype), pool.astype(dtype)

    def values(name: str) -> np.ndarray:
        shape = shapes[name]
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
