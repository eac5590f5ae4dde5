"""Qwen 1.5, 2 and 2.5: biased queries, keys and values, and perhaps a window in later layers."""

from dataclasses import replace

from paddle_moe.models._common import (
    dense_decoder,
    sliding_windows,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec


def describe(config: Config) -> DecoderSpec:
    return replace(qwen_decoder(config, late_layers(config)), qkv_bias=True)


def late_layers(config: Config) -> range:
    return range(config.count("max_window_layers", 28, least=0), config.count("num_hidden_layers"))


def qwen_decoder(config: Config, windowed_layers: range) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
    config.require("dual_chunk_attention_config")
    spec = dense_decoder(config)
    if not config.flag("use_sliding_window"):
        return spec
    return replace(spec, windows=sliding_windows(config, windowed_layers))
