"""A config as the metadata that llama.cpp's converter writes for it."""

import math

import gguf

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), "deepseek2"),
    **{name: name for name in ("qwen2", "qwen3", "olmoe", "granitemoe", "smollm3", "ernie4_5")},
    **{name: name.replace("_", "") for name in ("qwen2_moe", "qwen3_moe", "glm4_moe")},
    **{name: name.replace("_", "-") for name in ("gpt_oss", "minimax_m2")},
    "ernie4_5_moe": "ernie4_5-moe",
    "phi3": "phi3",
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    **dict.fromkeys(("n_shared_experts", "moe_num_shared_experts"), "expert_shared_count"),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), "expert_used_count"),
    **dict.fromkeys(
        ("first_k_dense_replace", "moe_layer_start_index"), "leading_dense_block_count"
    ),
    **dict.fromkeys(
        ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), "expert_count"
    ),
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
_DEFAULT_THETA = {
    "minimax_m2": 5e6,
    "mixtral": 1e6,
    "smollm3": 2e6,
    "ernie4_5": 5e5,
    "ernie4_5_moe": 5e5,
}


def rope_settings(config):
    theta = config.get("rope_theta", _DEFAULT_THETA.get(config["model_type"], 1e4))
    rope = {"rope_theta": theta} | (config.get("rope_scaling") or config.get("rope_parameters", {}))
    return rope | {"rope_type": rope.get("rope_type", rope.get("type"))}


def head_dim(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def _biased_routing(config):
    return {
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_norm": config.get("norm_topk_prob", True),
    }


def _partial_rope(config, default):
    fraction = config.get("partial_rotary_factor", default)
    fraction = rope_settings(config).get("partial_rotary_factor", fraction)
    return {"rope.dimension_count": int(head_dim(config) * fraction)}


def _deepseek2(config):
    mscale = rope_settings(config).get("mscale_all_dim")
    return {
        **({} if config["model_type"] == "deepseek_v2" else _biased_routing(config)),
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.scaling.yarn_log_multiplier": mscale and 0.1 * mscale,
    }


def _glm4moe(config):
    return _biased_routing(config) | _partial_rope(config, 0.5)


def _minimax_m2(config):
    return {
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_feed_forward_length": config["intermediate_size"],
        "rope.dimension_count": config["rotary_dim"],
    }


def _phi3(config):
    trained = config["original_max_position_embeddings"]
    stretch = math.log(config["max_position_embeddings"] / trained, trained)
    return _partial_rope(config, 1) | {
        "attention.sliding_window": config["sliding_window"] or 0,
        "rope.scaling.original_context_length": trained,
        "rope.scaling.attn_factor": math.sqrt(1 + stretch) if config["rope_scaling"] else None,
    }


def _gpt_oss(config):
    return {
        "attention.sliding_window": config["sliding_window"],
        "expert_feed_forward_length": config["intermediate_size"],
    }


_OWN_KEYS = {
    "deepseek2": _deepseek2,
    "glm4moe": _glm4moe,
    "gpt-oss": _gpt_oss,
    "minimax-m2": _minimax_m2,
    "phi3": _phi3,
}


def metadata(config):
    architecture, rope = ARCHITECTURES[config["model_type"]], rope_settings(config)
    values = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    values |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": head_dim(config)}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {key: rope[name] for name, key in _ROPE_KEYS.items() if name in rope}
        values["rope.scaling.type"] = rope["rope_type"]
    if architecture in _OWN_KEYS:
        values |= _OWN_KEYS[architecture](config)
    own = {f"{architecture}.{key}": value for key, value in values.items() if value is not None}
    return {"general.architecture": architecture, **own}
