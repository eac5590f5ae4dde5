"""The families that have recurrent layers: gated delta nets or Mamba-2."""

import numpy as np

from tests.support.nesting import nested_names
from tests.support.tiny_configs import llama_like
from tests.support.tiny_configs.llama_like import LLAMA, linear, mlp

_LINEAR, _FULL = "linear_attention", "full_attention"
_QWEN = {
    **LLAMA,
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 10,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
}
_QWEN3_5 = {
    **_QWEN,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}
_QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 50,
}
_NEMOTRON = {
    **{key: value for key, value in LLAMA.items() if key != "rms_norm_eps"},
    "model_type": "nemotron_h",
    "layer_norm_epsilon": 1e-3,
    "head_dim": 20,
    "mamba_num_heads": 9,
    "mamba_head_dim": 10,
    "n_groups": 3,
    "ssm_state_size": 14,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "mlp_hidden_act": "relu2",
    "n_routed_experts": 9,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "moe_shared_expert_intermediate_size": 50,
    "routed_scaling_factor": 2.5,
}
_GRANITE = {
    **llama_like.CONFIGS["granite"],
    "model_type": "granitemoehybrid",
    "shared_intermediate_size": 50,
    "mamba_expand": 2,
    "mamba_n_heads": 8,
    "mamba_d_head": 18,
    "mamba_d_state": 12,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
}


def _beside_a_tower(model_type, text_config):
    return {
        "model_type": model_type,
        "tie_word_embeddings": text_config.get("tie_word_embeddings", False),
        "text_config": text_config | {"model_type": f"{model_type}_text"},
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 72},
    }


CONFIGS = {
    "qwen3_5": _beside_a_tower("qwen3_5", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": _beside_a_tower(
        "qwen3_5_moe",
        {key: value for key, value in _QWEN3_5.items() if key != "intermediate_size"}
        | _QWEN_EXPERTS
        | {"num_hidden_layers": 2, "layer_types": [_LINEAR, _FULL], "torch_dtype": "bfloat16"},
    ),
    "qwen3_next": {
        **_QWEN,
        **_QWEN_EXPERTS,
        "model_type": "qwen3_next",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "attention_bias": True,
        "linear_conv_kernel_dim": 3,
        "linear_num_key_heads": 2,
        "partial_rotary_factor": 0.5,
        "rope_theta": 5000000,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
    },
    "nemotron_h": {
        **_NEMOTRON,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*M-",
        "mlp_bias": True,
    },
    "nemotron_h_latent": {
        **_NEMOTRON,
        "num_hidden_layers": 3,
        "layers_block_type": ["attention", "mamba", "moe"],
        "moe_latent_size": 26,
        "n_group": 3,
        "topk_group": 2,
        "mamba_num_heads": 6,
        "n_groups": 2,
        "use_bias": True,
        "use_conv_bias": False,
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
    },
    "granitemoehybrid_dense": {
        **_GRANITE,
        "layer_types": ["attention", "mamba"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
        "torch_dtype": "float32",
    },
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
    },
}


def _prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _attention(config, query_width=1):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head, bias = config.get("head_dim", hidden // heads), config.get("attention_bias")
    return {
        **linear("q_proj", query_width * heads * head, hidden, bias),
        **linear("k_proj", config["num_key_value_heads"] * head, hidden, bias),
        **linear("v_proj", config["num_key_value_heads"] * head, hidden, bias),
        **linear("o_proj", hidden, heads * head, bias),
    }


def _delta_net(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    inputs = {"qkv": qkv, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        inputs = {"qkvz": qkv + values, "ba": 2 * heads}
    return {
        **{f"in_proj_{name}.weight": (outputs, hidden) for name, outputs in inputs.items()},
        "conv1d.weight": (qkv, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        **linear("out_proj", hidden, values),
    }


def _mamba(hidden, heads, head_dim, groups, state, taps, conv_bias, bias):
    values = heads * head_dim
    convolved = values + 2 * groups * state
    return {
        **linear("in_proj", values + convolved + heads, hidden, bias),
        "conv1d.weight": (convolved, 1, taps),
        **({"conv1d.bias": (convolved,)} if conv_bias else {}),
        **dict.fromkeys(("A_log", "dt_bias", "D"), (heads,)),
        "norm.weight": (values,),
        **linear("out_proj", hidden, values, bias),
    }


def _qwen_feed_forward(config, index):
    hidden, experts = config["hidden_size"], config.get("num_experts")
    if not experts or index in config["mlp_only_layers"]:
        return mlp("", hidden, config["intermediate_size"])
    width = config["moe_intermediate_size"]
    shapes = linear("gate", experts, hidden) | linear("shared_expert_gate", 1, hidden)
    shapes |= mlp("shared_expert.", hidden, config["shared_expert_intermediate_size"])
    if config["model_type"] == "qwen3_next":
        for expert in range(experts):
            shapes |= mlp(f"experts.{expert}.", hidden, width)
        return shapes
    stacks = {"gate_up_proj": (experts, 2 * width, hidden), "down_proj": (experts, hidden, width)}
    return shapes | _prefixed("experts.", stacks)


def _qwen_layer(config, index):
    kinds = config.get("layer_types")
    if kinds[index] == _LINEAR if kinds else (index + 1) % config["full_attention_interval"]:
        mixer = _prefixed("linear_attn.", _delta_net(config))
    else:
        norms = dict.fromkeys(("q_norm.weight", "k_norm.weight"), (config["head_dim"],))
        mixer = _prefixed("self_attn.", _attention(config, query_width=2) | norms)
    return mixer | _prefixed("mlp.", _qwen_feed_forward(config, index))


def _granite_layer(config, index):
    hidden, shared = config["hidden_size"], config["shared_intermediate_size"]
    shapes = _prefixed("self_attn.", _attention(config))
    if config["layer_types"][index] == "mamba":
        keys = "n_heads", "d_head", "n_groups", "d_state", "d_conv", "conv_bias", "proj_bias"
        shapes = _prefixed("mamba.", _mamba(hidden, *(config.get(f"mamba_{key}") for key in keys)))
    shapes |= linear("shared_mlp.input_linear", 2 * shared, hidden)
    shapes |= linear("shared_mlp.output_linear", hidden, shared)
    if experts := config["num_local_experts"]:
        width = config["intermediate_size"]
        shapes |= {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * width, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, width),
        }
    return shapes


def _ungated_mlp(prefix, hidden, width, bias=False):
    shapes = mlp(prefix, hidden, width, bias)
    return {name: shape for name, shape in shapes.items() if "gate_proj" not in name}


def _nemotron_module(config, kind):
    hidden, bias = config["hidden_size"], config.get("mlp_bias")
    if kind in ("M", "mamba"):
        keys = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
        return _mamba(hidden, *map(config.get, (*keys, "use_conv_bias", "use_bias")))
    if kind in ("*", "attention"):
        return _attention(config)
    if kind in ("-", "mlp"):
        return _ungated_mlp("", hidden, config["intermediate_size"], bias)
    experts, latent = config["n_routed_experts"], config.get("moe_latent_size")
    shapes = linear("gate", experts, hidden) | {"gate.e_score_correction_bias": (experts,)}
    for expert in range(experts):
        width = config["moe_intermediate_size"]
        shapes |= _ungated_mlp(f"experts.{expert}.", latent or hidden, width)
    if latent:
        shapes |= linear("fc1_latent_proj", latent, hidden)
        shapes |= linear("fc2_latent_proj", hidden, latent)
    width = config["moe_shared_expert_intermediate_size"]
    return shapes | _ungated_mlp("shared_experts.", hidden, width, bias)


def _nemotron(config):
    table, norm = (config["vocab_size"], config["hidden_size"]), (config["hidden_size"],)
    shapes = {"embeddings.weight": table, "norm_f.weight": norm}
    kinds = config.get("layers_block_type") or config["hybrid_override_pattern"]
    for index, kind in enumerate(kinds):
        layer = {"norm.weight": norm} | _prefixed("mixer.", _nemotron_module(config, kind))
        shapes |= _prefixed(f"layers.{index}.", layer)
    return _prefixed("backbone.", shapes) | {"lm_head.weight": table}


def tensor_shapes(name, config):
    if name.startswith("nemotron"):
        return _nemotron(config)
    table, norm = (config["vocab_size"], config["hidden_size"]), (config["hidden_size"],)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": norm}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
        layer |= (_qwen_layer if name.startswith("qwen") else _granite_layer)(config, index)
        shapes |= _prefixed(f"model.layers.{index}.", layer)
    if "vision_config" in config:
        shapes = nested_names(shapes, "model.language_model.")
        shapes["model.visual.merger.norm.weight"] = (16,)
    return shapes | ({"mtp.norm.weight": norm} if name.startswith("qwen") else {})


def adjust(tensor, values):
    if tensor.endswith("A_log"):
        # Some heads forget within a token, and others remember all of the prompt.
        return np.linspace(-7, 1, len(values))[np.argsort(values)]
    return values
