"""Families that only rename, fuse or reconfigure the layers of those in llama_like.py."""

from tests.support.nesting import nested_names
from tests.support.tiny_configs import llama_like
from tests.support.tiny_configs.llama_like import DEEPSEEK, LLAMA

CONFIGS = {
    "kimi_k25": {
        "model_type": "kimi_k25",
        "tie_word_embeddings": False,
        "text_config": {
            **DEEPSEEK,
            "model_type": "kimi_k2",
            "attention_bias": False,
            "n_shared_experts": 1,
            "n_group": 1,
            "topk_group": 1,
            "num_nextn_predict_layers": 0,
            "rope_theta": 50000.0,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
        "vision_config": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 8},
        "projection_hidden_size": 64,
    },
    "glm4_moe_lite": {
        **{key: value for key, value in DEEPSEEK.items() if key not in ("n_group", "topk_group")},
        "model_type": "glm4_moe_lite",
        "attention_bias": False,
        "topk_method": "noaux_tc",
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["dense", "sparse"],
        "partial_rotary_factor": 1.0,
        "rope_scaling": None,
        "rope_theta": 1000000,
    },
    "minimax_m2": {
        **LLAMA,
        "model_type": "minimax_m2",
        "intermediate_size": 22,
        "head_dim": 20,
        "rotary_dim": 10,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "attn_type_list": [1, 1],
        "qk_norm_type": "per_layer",
        "use_qk_norm": True,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
        "num_mtp_modules": 3,
    },
    "phi3": {
        **LLAMA,
        "model_type": "phi3",
        "pad_token_id": None,
        "sliding_window": 37,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 1024,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.1, 1.7, 2.3],
            "long_factor": [1.4, 9.5, 31],
        },
    },
}


def _fused(shapes, parts, whole):
    """Concatenates each layer's projections."""
    for name in [name for name in shapes if f".{parts[0]}." in name]:
        rows, columns = zip(*(shapes.pop(name.replace(parts[0], p)) for p in parts), strict=True)
        shapes[name.replace(parts[0], whole)] = (sum(rows), columns[0])
    return shapes


def _minimax(config):
    shapes = llama_like.tensor_shapes("mixtral", config | {"model_type": "mixtral"})
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        shapes[f"{layer}.block_sparse_moe.e_score_correction_bias"] = (config["num_local_experts"],)
        for part in "qk":
            outputs, _ = shapes[f"{layer}.self_attn.{part}_proj.weight"]
            shapes[f"{layer}.self_attn.{part}_norm.weight"] = (outputs,)
    return shapes


def tensor_shapes(name, config):
    if name == "minimax_m2":
        return _minimax(config)
    if name == "phi3":
        shapes = llama_like.tensor_shapes(name, config)
        shapes = _fused(shapes, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
        return _fused(shapes, ("gate_proj", "up_proj"), "gate_up_proj")
    shapes = llama_like.tensor_shapes("deepseek_v3", config | {"model_type": "deepseek_v3"})
    if name == "glm4_moe_lite":
        return shapes
    return nested_names(shapes, "language_model.model.") | {"mm_projector.pre_norm.weight": (64,)}
