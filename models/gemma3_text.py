"""Gemma 3: norms of 1 + w around each block, and five windowed layers for each full one."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models._gemma import (
    DEFAULTS,
    FULL,
    SLIDING,
    gemma_attention,
    gemma_decoder,
    layer_kinds,
)


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        **DEFAULTS, vocab_size=262208, num_hidden_layers=26, sliding_window=4096, rope_theta=1e6
    )
    config.require("use_bidirectional_attention", False)
    config.require("attn_logit_softcapping")
    config.require("per_layer_config", {})
    # In the older spelling, `rope_theta` and `rope_scaling` are for the full layers alone.
    local_base = config.number("rope_local_base_freq", 1e4)
    configs = {FULL: config, SLIDING: config.with_values(rope_theta=local_base, rope_scaling=None)}
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    kinds = layer_kinds(config, config.count("sliding_window_pattern", 6))
    mixers = [gemma_attention(configs[kind], kind, scale) for kind in kinds]
    return gemma_decoder(config, mixers, norm_offset=1)
