"""Gemma, spelled as its published checkpoints are."""

from tests.support.nesting import nested_names
from tests.support.tiny_configs.llama_like import BOS, END_OF_TURN, EOS, VOCABULARY, linear, mlp

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 42,
    "intermediate_size": 52,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "sliding_window": 23,
    "max_position_embeddings": 1024,
    "final_logit_softcapping": 4.0,
}
_TOKENS = {"bos_token_id": BOS, "eos_token_id": [EOS, END_OF_TURN]}
_SMALL_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
CONFIGS = {
    "gemma3": {
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        **_TOKENS,
        "vision_config": {"model_type": "siglip_vision_model", **_SMALL_TOWER},
        "text_config": {
            **_SIZES,
            "model_type": "gemma3_text",
            "num_hidden_layers": 3,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 14,
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            # transformers applies the cap only if it loads the text model alone.
            "final_logit_softcapping": None,
        },
    },
    # The features of the small models and of the one with experts, all at once.
    "gemma4": {
        "model_type": "gemma4",
        "torch_dtype": "bfloat16",
        **_TOKENS,
        "text_config": {
            **_SIZES,
            "model_type": "gemma4_text",
            "num_hidden_layers": 5,
            "layer_types": [
                f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
            ],
            "rope_parameters": {
                "full_attention": {
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 500.0,
                    "rope_type": "proportional",
                },
                "sliding_attention": {"rope_theta": 300.0, "rope_type": "default"},
            },
            "rms_norm_eps": 0.01,
            "global_head_dim": 28,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 11,
            "vocab_size_per_layer_input": VOCABULARY,
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 22,
            "use_bidirectional_attention": "vision",
        },
    },
    # The text model alone, in the spelling that transformers saves.
    "gemma4_unified": {
        **_SIZES,
        **_TOKENS,
        "model_type": "gemma4_unified_text",
        "torch_dtype": "float32",
        "num_hidden_layers": 2,
        "attention_bias": True,
        "per_layer_config": {"1": {"head_dim": 16, "num_key_value_heads": 3}},
    },
}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def _attention(config, index):
    own = config | config.get("per_layer_config", {}).get(str(index), {})
    head, kv_heads, has_values = own["head_dim"], own["num_key_value_heads"], True
    if "global_head_dim" in config and config["layer_types"][index] == "full_attention":
        head, has_values = config["global_head_dim"], not config["attention_k_eq_v"]
        kv_heads = kv_heads if has_values else config["num_global_key_value_heads"]
    hidden, bias = config["hidden_size"], config.get("attention_bias")
    return {
        **linear("q_proj", config["num_attention_heads"] * head, hidden, bias),
        **linear("k_proj", kv_heads * head, hidden, bias),
        **(linear("v_proj", kv_heads * head, hidden, bias) if has_values else {}),
        **linear("o_proj", hidden, config["num_attention_heads"] * head, bias),
        "q_norm.weight": (head,),
        "k_norm.weight": (head,),
    }


def _experts(config):
    hidden, count, width = (
        config[key] for key in ("hidden_size", "num_experts", "moe_intermediate_size")
    )
    norms = (
        "post_feedforward_layernorm_1",
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_2",
    )
    return {
        **{f"{norm}.weight": (hidden,) for norm in norms},
        **linear("router.proj", count, hidden),
        "router.scale": (hidden,),
        "router.per_expert_scale": (count,),
        "experts.gate_up_proj": (count, 2 * width, hidden),
        "experts.down_proj": (count, hidden, width),
    }


def _layer(config, index):
    hidden, size = config["hidden_size"], config.get("hidden_size_per_layer_input")
    is_shared = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    is_wide = is_shared and config["use_double_wide_mlp"]
    shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in _NORMS}
    shapes |= {f"self_attn.{part}": shape for part, shape in _attention(config, index).items()}
    shapes |= mlp("mlp.", hidden, (1 + is_wide) * config["intermediate_size"])
    if config["model_type"] != "gemma3_text":
        shapes["layer_scalar"] = (1,)
    if size:
        shapes |= linear("per_layer_input_gate", size, hidden)
        shapes |= linear("per_layer_projection", hidden, size)
        shapes["post_per_layer_input_norm.weight"] = (hidden,)
    return shapes | (_experts(config) if config.get("enable_moe_block") else {})


def tensor_shapes(name, config):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    shapes = linear("model.embed_tokens", VOCABULARY, hidden) | {"model.norm.weight": (hidden,)}
    if size := config.get("hidden_size_per_layer_input"):
        shapes |= linear("model.embed_tokens_per_layer", VOCABULARY, layers * size)
        shapes |= linear("model.per_layer_model_projection", layers * size, hidden)
        shapes["model.per_layer_projection_norm.weight"] = (size,)
    for index in range(layers):
        shapes |= {
            f"model.layers.{index}.{part}": shape for part, shape in _layer(config, index).items()
        }
    prefixes = {"gemma3": "language_model.model.", "gemma4": "model.language_model."}
    return nested_names(shapes, prefixes.get(name, "model."))


def adjust(tensor, values):
    if tensor.endswith("layer_scalar"):
        return 0.8 + 0.1 * values
    if tensor.endswith("router.scale"):
        return 4 + 4 * values
    if tensor.endswith("per_expert_scale"):
        return 1 + 0.5 * values
    if tensor.startswith("language_model.") and "norm" in tensor:
        return values - 1  # Gemma 3 adds 1
    # Gemma 4 does not scale its scores, and relies on these weights instead.
    return values / 3 if tensor.endswith("q_norm.weight") else values
