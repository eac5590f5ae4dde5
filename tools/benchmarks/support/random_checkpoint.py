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

LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
DEEPSEEK_V2_LITE = {
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "max_position_embeddings": 163840,
    "q_lora_rank": None,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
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
