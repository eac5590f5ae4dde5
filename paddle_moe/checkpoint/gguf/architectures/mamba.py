"""Nemotron-H and Granite, whose layers may be Mamba-2."""

from paddle_moe.checkpoint.gguf.architectures.deepseek import read_deepseek_experts
from paddle_moe.checkpoint.gguf.layout import Architecture, recurrent_names
from paddle_moe.checkpoint.gguf.model_config import (
    Model,
    Values,
    read_attention,
    read_experts,
    shared_expert_size,
)
from paddle_moe.checkpoint.gguf.transforms import DEINTERLEAVE_HEADS, RECURRENT_TRANSFORMS

_MAMBA_KEYS = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
_NEMOTRON_LETTERS = {"ssm_in.weight": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}


def _nemotron_h(model: Model) -> Values:
    # Attention has no RoPE, and the converter writes a size for it that may not be a head's.
    attention, heads = read_attention(model, partial_rope=True), model.count("ssm.time_step_rank")
    del attention["partial_rotary_factor"]
    letters = {
        i: letter for name, letter in _NEMOTRON_LETTERS.items() for i in model.layers_with(name)
    }
    rms_epsilon = model.get("attention.layer_norm_rms_epsilon")
    return {
        "model_type": "nemotron_h",
        **attention,
        "hybrid_override_pattern": "".join(letters.get(i, "-") for i in range(model.layer_count)),
        "layer_norm_epsilon": model.number("attention.layer_norm_epsilon", rms_epsilon),
        "intermediate_size": model.columns("ffn_down.weight") or None,
        "mlp_bias": model.has("ffn_up.bias", "ffn_up_shexp.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": model.quotient("ssm.inner_size", heads),
        "n_groups": model.count("ssm.group_count"),
        "ssm_state_size": model.count("ssm.state_size"),
        "conv_kernel": model.count("ssm.conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_in.bias"),
    }


def _nemotron_h_moe(model: Model) -> Values:
    return _nemotron_h(model) | {
        **read_deepseek_experts(model),
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": shared_expert_size(model),
        "moe_latent_size": model.get("moe_latent_size") or None,
    }


def _granite(model: Model) -> Values:
    """Granite 3, or a Granite 4 without Mamba, whose file still has Mamba's keys."""
    model.ignore(*(f"ssm.{key}" for key in _MAMBA_KEYS))
    attention, shared = read_attention(model), shared_expert_size(model)
    values = {
        "model_type": "granitemoe",
        **attention,
        "attention_multiplier": model.number("attention.scale", attention["head_dim"] ** -0.5),
        "embedding_multiplier": model.number("embedding_scale", 1),
        "residual_multiplier": model.number("residual_scale", 1),
        "logits_scaling": model.number("logit_scale", 1),
        "num_local_experts": 0,
    }
    if model.get("expert_count"):
        values |= read_experts(model, "num_local_experts")
        if not shared:
            return values
    return values | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": shared or model.columns("ffn_down.weight"),
        "layer_types": ["attention"] * model.layer_count,
        # llama.cpp has taken over this key to say whether there is RoPE.
        "position_embedding_type": "rope" if model.flag("rope.scaling.finetuned", True) else "nope",
    }


def _granitehybrid(model: Model) -> Values:
    key_heads = model.for_each_layer("attention.head_count_kv")
    return _granite(model) | {
        "layer_types": ["attention" if count else "mamba" for count in key_heads],
        "mamba_expand": model.quotient("ssm.inner_size", model.count("embedding_length")),
        "mamba_n_heads": model.count("ssm.time_step_rank"),
        "mamba_n_groups": model.count("ssm.group_count"),
        "mamba_d_state": model.count("ssm.state_size"),
        "mamba_d_conv": model.count("ssm.conv_kernel"),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
    }


_TRANSFORMS = (DEINTERLEAVE_HEADS, *RECURRENT_TRANSFORMS)
_NAMES = recurrent_names("mamba", {"ssm_in": "in_proj", "ssm_d": "D"})
_NEMOTRON_NAMES = _NAMES | {
    "output_norm": "model.norm_f",
    "attn_norm": "norm",
    "ffn_latent_down": "mlp.descend",
    "ffn_latent_up": "mlp.ascend",
}
ARCHITECTURES = {
    "granite": Architecture(_granite, [DEINTERLEAVE_HEADS]),
    "granitemoe": Architecture(_granite, [DEINTERLEAVE_HEADS]),
    "granitehybrid": Architecture(_granitehybrid, _TRANSFORMS, _NAMES),
    "nemotron_h": Architecture(_nemotron_h, _TRANSFORMS, _NEMOTRON_NAMES),
    "nemotron_h_moe": Architecture(_nemotron_h_moe, _TRANSFORMS, _NEMOTRON_NAMES),
}
