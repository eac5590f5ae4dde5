"""Tiny block-scaled FP8 checkpoints, wide enough to have several blocks, the last one partial."""

import re

import ml_dtypes
import numpy as np

from tests.support import tiny_models

_WIDE = {"intermediate_size": 330, "moe_intermediate_size": 330}


def section(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": block}


def write(name, folder, block, monkeypatch):
    """The FP8 folder, and one with the same values in float32."""
    config = tiny_models.CONFIGS[name]
    monkeypatch.setitem(
        tiny_models.CONFIGS, name, config | {k: _WIDE[k] for k in _WIDE if k in config}
    )
    rng, exact, coded = np.random.default_rng(0), tiny_models.weights(name), {}
    for tensor, values in exact.items():
        if values.ndim < 2 or not re.search(r"(?<!weights)_proj|_linear|\.wq_b|\.wk", tensor):
            continue
        *stack, rows, columns = values.shape
        scales = rng.uniform(0.002, 0.01, (*stack, -(-rows // block[0]), -(-columns // block[1])))
        scales = scales.astype("bfloat16" if stack else "float32")
        each = (
            scales.astype(np.float32)
            .repeat(block[0], -2)
            .repeat(block[1], -1)[..., :rows, :columns]
        )
        codes = np.clip(values.astype(np.float32) / each, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        coded |= {tensor: codes, f"{tensor}_scale_inv": scales}
        exact[tensor] = codes.astype(np.float32) * each
    settings = {"quantization_config": section(block)}
    return (
        tiny_models.write(name, folder / "fp8", config=settings, tensors=exact | coded, shards=2),
        tiny_models.write(name, folder / "exact", tensors=exact),
    )
