"""Gemma 3 and 4."""

import numpy as np

from paddle_moe.checkpoint.gguf.layout import EXPERTS, Architecture
from paddle_moe.checkpoint.gguf.model_config import (
    ROPE_FACTORS,
    Model,
    Values,
    expert_size,
    fraction,
    read_attention,
    read_experts,
)
from paddle_moe.checkpoint.gguf.transforms import Tensors, for_each, less_one
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.rope import FREQUENCY_FACTORS

# Only the 27B Gemma 3 does not scale its scores by the size of a head. A file does not say so.
_LAYERS_OF_27B = 62
# The converter stops a pair of channels from turning with a divisor of 1e30.
_STOPPED = 1e29


def _gemma(model: Model, has_window: list[int]) -> Values:
    return {
        "hidden_act": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": ["sliding_attention" if each else "full_attention" for each in has_window],
        "sliding_window": model.count("attention.sliding_window") if any(has_window) else None,
        "final_logit_softcapping": model.get("final_logit_softcapping") or None,
    }


def _gemma3(model: Model) -> Values:
    attention, layers = read_attention(model), range(model.layer_count)
    has_windows = bool(model.get("attention.sliding_window"))
    scalar = attention["head_dim"]
    if len(layers) == _LAYERS_OF_27B:
        scalar = model.count("embedding_length") // model.count("attention.head_count")
    return {
        "model_type": "gemma3_text",
        **_gemma(model, [has_windows and index % 6 < 5 for index in layers]),
        **attention,
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": model.number("rope.freq_base_swa", 10000.0),
    }


def _gemma4_rope(model: Model) -> Values:
    model.require("rope.scaling.type", "none")
    factors = model.rope_factors(ROPE_FACTORS) or [1.0]
    turning = factors.count(1.0)
    if not turning or any(factor < _STOPPED for factor in factors[turning:]):
        raise CheckpointError(f"{model.origin}: {ROPE_FACTORS} must be ones, and then 1e30")
    full = {
        "rope_type": "proportional",
        "rope_theta": model.number("rope.freq_base"),
        "partial_rotary_factor": fraction(turning, len(factors)),
    }
    sliding = {"rope_type": "default", "rope_theta": model.number("rope.freq_base_swa", 10000.0)}
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        **dict.fromkeys(("rope_theta", FREQUENCY_FACTORS)),
    }


def _gemma4_heads(model: Model, layers: list[int], suffix: str) -> Values:
    """The keys and values of the layers of one kind."""
    size = model.count(f"attention.key_length{suffix}")
    model.require(f"attention.value_length{suffix}", size)
    model.require(f"rope.dimension_count{suffix}", size)
    count = model.shared_count("attention.head_count_kv", layers=layers)
    return {"num_key_value_heads": count, "head_dim": size}


def _gemma4_experts(model: Model) -> Values:
    if not model.get("expert_count"):
        return {}
    experts = read_experts(model, "num_experts", "top_k_experts")
    return {"enable_moe_block": True, "moe_intermediate_size": expert_size(model), **experts}


def _gemma4(model: Model) -> Values:
    has_window = model.for_each_layer("attention.sliding_window_pattern")
    sliding = [index for index, each in enumerate(has_window) if each]
    full = [index for index, each in enumerate(has_window) if not each]
    with_keys, with_values = ({*model.layers_with(f"attn_{part}.weight")} for part in "kv")
    sizes = model.for_each_layer("feed_forward_length")
    per_layer = model.tensors.get("per_layer_token_embd.weight")
    return {
        "model_type": "gemma4_text",
        **_gemma(model, has_window),
        **_gemma4_rope(model),
        **_gemma4_experts(model),
        **_gemma4_heads(model, sliding, "_swa"),
        "per_layer_config": dict.fromkeys(map(str, full), _gemma4_heads(model, full, "")),
        "attention_bias": model.has("attn_output.bias"),
        "attention_k_eq_v": not (with_keys - with_values).isdisjoint(full),
        "num_kv_shared_layers": model.count("attention.shared_kv_layers", 0, minimum=0),
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": model.count(
            "embedding_length_per_layer_input", 0, minimum=0
        ),
        "vocab_size_per_layer_input": per_layer and per_layer.shape[0],
    }


def _with_expert_scales(tensors: Tensors, _: Config) -> Tensors:
    """In NVFP4 they have become part of each down projection's own scale, which leaves ones."""

    def read_ones(rows: range, _: range) -> np.ndarray:
        return np.ones((len(rows), 1), np.float32)

    return tensors | {
        name.replace("weight", "scale"): StoredTensor(
            name, stack.path, stack.shape[:1], "float32", read_ones
        )
        for name, stack in tensors.items()
        if name.endswith("ffn_down_exps.weight")
        and stack.encoding
        and stack.encoding.multipliers == "e4m3"
    }


_GEMMA3_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = _GEMMA3_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    EXPERTS: "experts",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
ARCHITECTURES = {
    "gemma3": Architecture(_gemma3, [for_each(r"norm\.weight$", less_one)], _GEMMA3_NAMES),
    "gemma4": Architecture(_gemma4, [_with_expert_scales], _GEMMA4_NAMES),
}
