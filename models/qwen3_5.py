"""Qwen3.5: Qwen3 with a gated delta net in most layers, and a gate on the others' attention."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, DeltaNetSpec
from paddle_moe.models._common import (
    conv_taps,
    head_counts,
    layer_count,
    read_attention,
    read_decoder,
    recurrent_layers,
    state_size,
)


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        head_dim=256,
        partial_rotary_factor=0.25,
        max_position_embeddings=32768,
        linear_num_value_heads=32,
        linear_num_key_heads=16,
    )
    config.require("dual_chunk_attention_config")
    config.require("use_sliding_window", False)
    config.require("attn_output_gate", True)
    for activation in ("hidden_act", "output_gate_type"):
        config.require(activation, "silu", "swish")
    # For text, the three axes of multimodal RoPE share a position, which makes it the plain kind.
    attention = read_attention(config, bias=config.flag("attention_bias"), partial_rope=True)
    attention = replace(attention, qk_norm="each head", qk_norm_offset=1, output_gate=True)
    heads, key_heads = head_counts(config, "linear_num_value_heads", "linear_num_key_heads")
    delta_net = DeltaNetSpec(
        heads,
        key_heads,
        key_dim=state_size(config, "linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        conv_taps=conv_taps(config, "linear_conv_kernel_dim"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
    )
    interval = config.count("full_attention_interval", 4)
    by_interval = [index for index in range(layer_count(config)) if (index + 1) % interval]
    spec = read_decoder(config, attention, norm_offset=1)
    spec = spec.with_layers(recurrent_layers(config, by_interval), mixer=delta_net)
    return replace(spec, skipped_prefixes=("mtp.", "model.visual."))
