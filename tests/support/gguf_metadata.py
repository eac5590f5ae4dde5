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
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    **{name: name for name in ("phi3", "nemotron_h")},
    "granitemoehybrid": "granitehybrid",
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
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_local_base_freq": "rope.freq_base_swa",
    "moe_latent_size": "moe_latent_size",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    **dict.fromkeys(
        (
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        ),
        "expert_shared_feed_forward_length",
    ),
    **dict.fromkeys(("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv"), "ssm.conv_kernel"),
    **dict.fromkeys(("linear_key_head_dim", "ssm_state_size", "mamba_d_state"), "ssm.state_size"),
    **dict.fromkeys(("linear_num_key_heads", "n_groups", "mamba_n_groups"), "ssm.group_count"),
    **dict.fromkeys(
        ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads"), "ssm.time_step_rank"
    ),
    "full_attention_interval": "full_attention_interval",
    **dict.fromkeys(("n_shared_experts", "moe_num_shared_experts"), "expert_shared_count"),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "top_k_experts"), "expert_used_count"),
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
    "gemma3_text": 1e6,
    "mixtral": 1e6,
    "smollm3": 2e6,
    "ernie4_5": 5e5,
    "ernie4_5_moe": 5e5,
}


def architecture_of(config):
    name = ARCHITECTURES[config["model_type"]]
    if name == "granitehybrid" and "mamba" not in config["layer_types"]:
        return "granitemoe" if config["num_local_experts"] else "granite"
    return "nemotron_h_moe" if name == "nemotron_h" and "E" in _nemotron_pattern(config) else name


def rope_settings(config):
    theta = config.get("rope_theta", _DEFAULT_THETA.get(config["model_type"], 1e4))
    rope = {"rope_theta": theta} | (config.get("rope_scaling") or config.get("rope_parameters", {}))
    rope |= rope.get("full_attention", {})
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
    mscale, indexers = rope_settings(config).get("mscale_all_dim"), config.get("indexer_types")
    return {
        **({} if config["model_type"] == "deepseek_v2" else _biased_routing(config)),
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.scaling.yarn_log_multiplier": mscale and 0.1 * mscale,
        "attention.indexer.types": indexers and [kind == "full" for kind in indexers],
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


def _delta_net(config):
    kinds, sections = config.get("layer_types"), rope_settings(config).get("mrope_section")
    return _partial_rope(config, 0.25) | {
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": kinds and [kind == "linear_attention" for kind in kinds],
        "rope.dimension_sections": sections and [*sections, 0],
    }


def _key_heads(config, has_attention):
    return {"attention.head_count_kv": [config["num_key_value_heads"] * on for on in has_attention]}


def _nemotron_pattern(config):
    letters = {"mamba": "M", "attention": "*", "moe": "E", "mlp": "-"}
    return config.get("hybrid_override_pattern") or [*map(letters.get, config["layers_block_type"])]


def _nemotron_h(config):
    pattern = _nemotron_pattern(config)
    kind, size = ("E", "moe_intermediate_size") if "E" in pattern else ("-", "intermediate_size")
    expert_keys = [key for key in _KEYS.values() if key.startswith("expert_")]
    return _key_heads(config, [letter == "*" for letter in pattern]) | {
        **dict.fromkeys([] if kind == "E" else expert_keys),
        "feed_forward_length": [config[size] * (letter == kind) for letter in pattern],
        "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
        "expert_weights_norm": config.get("norm_topk_prob", True) if kind == "E" else None,
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
        "rope.scaling.finetuned": False,
    }


def _granitehybrid(config):
    return _key_heads(config, [kind == "attention" for kind in config["layer_types"]]) | {
        "ssm.inner_size": config["mamba_expand"] * config["hidden_size"],
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
    }


def _gemma3(config):
    return {
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "attention.sliding_window": config["sliding_window"],
    }


def _gemma4(config):
    has_window = [kind == "sliding_attention" for kind in config["layer_types"]]
    heads = config["num_global_key_value_heads"], config["num_key_value_heads"]
    shared, size = config["num_kv_shared_layers"], config["intermediate_size"]
    late_size = size * (1 + config["use_double_wide_mlp"])
    return _gemma3(config) | {
        "feed_forward_length": [size] * (len(has_window) - shared) + [late_size] * shared,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "attention.sliding_window_pattern": has_window,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [heads[each] for each in has_window],
        **dict.fromkeys(
            ("attention.key_length", "rope.dimension_count"), config["global_head_dim"]
        ),
        **dict.fromkeys(
            ("attention.key_length_swa", "rope.dimension_count_swa"), config["head_dim"]
        ),
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
    }


_OWN_KEYS = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _delta_net),
    "nemotron_h": _nemotron_h,
    "granitehybrid": _granitehybrid,
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _deepseek2),
    "glm4moe": _glm4moe,
    "gpt-oss": _gpt_oss,
    "minimax-m2": _minimax_m2,
    "phi3": _phi3,
}


def metadata(config):
    architecture, rope = architecture_of(config), rope_settings(config)
    values = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    values |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": head_dim(config)}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {key: rope[name] for name, key in _ROPE_KEYS.items() if name in rope}
        values["rope.scaling.type"] = rope["rope_type"]
    if own_keys := _OWN_KEYS.get(ARCHITECTURES[config["model_type"]]):
        values |= own_keys(config)
    own = {f"{architecture}.{key}": value for key, value in values.items() if value is not None}
    return {"general.architecture": architecture, **own}
