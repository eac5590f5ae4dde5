"""The families whose attention is over the keys that an indexer selects.

A score is exactly 0 where every head's ReLU is, and transformers breaks such ties in no set order.
With this many heads none occurs.
"""

from tests.support.tiny_configs import llama_like
from tests.support.tiny_configs.llama_like import DEEPSEEK, linear

_SPARSE = {**DEEPSEEK, "n_shared_experts": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
CONFIGS = {
    "deepseek_v32": {
        **_SPARSE,
        "model_type": "deepseek_v32",
        "index_n_heads": 19,
        "index_head_dim": 22,
        "index_topk": 21,
    },
    # Its widths are whole 16-byte chunks, which a GPU's matrix instructions need.
    "glm_moe_dsa": {
        **{key: value for key, value in _SPARSE.items() if key != "rope_scaling"},
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 3,
        "attention_bias": False,
        "n_group": 1,
        "topk_group": 1,
        "head_dim": 14,
        "kv_lora_rank": 40,
        "qk_rope_head_dim": 8,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": 1000, "rope_type": "default"},
        "index_n_heads": 17,
        "index_head_dim": 24,
        "index_topk": 37,
        "index_topk_freq": 4,
        "index_skip_topk_offset": 2,
        "index_topk_pattern": None,
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "dense"],
    },
}


def tensor_shapes(name, config):
    shapes = llama_like.tensor_shapes("deepseek_v3", config | {"model_type": "deepseek_v3"})
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    for index, kind in enumerate(
        config.get("indexer_types", ["full"] * config["num_hidden_layers"])
    ):
        if kind == "full":
            prefix = f"model.layers.{index}.self_attn.indexer."
            shapes |= linear(f"{prefix}wq_b", heads * width, config["q_lora_rank"])
            shapes |= linear(f"{prefix}wk", width, hidden)
            shapes |= linear(f"{prefix}weights_proj", heads, hidden)
            shapes |= {f"{prefix}k_norm.{part}": (width,) for part in ("weight", "bias")}
    return shapes


def adjust(tensor, values):
    return values - 1 if tensor.endswith("k_norm.bias") else values
