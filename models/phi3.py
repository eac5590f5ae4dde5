"""Phi-3, 3.5 and 4: Mistral with partial RoPE. The loader splits its fused projections."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, FusedLayout
from paddle_moe.models._common import read_attention, read_decoder, with_sliding_window


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        config.require(key, False)
    # Early Phi-3 configs mean a kind of LongRoPE by "yarn".
    for key in ("type", "rope_type"):
        config.section("rope_scaling").require(key, "default", "longrope", "su")
    spec = read_decoder(config, read_attention(config, partial_rope=True))
    spec = replace(spec, fused_layout=FusedLayout(concatenated_qkv=True))
    # Phi-3.5 and Phi-4-mini turn the window off by making it longer than the context.
    if config.count("sliding_window", spec.max_positions, limit=1 << 30) >= spec.max_positions:
        return spec
    return with_sliding_window(spec, config)
