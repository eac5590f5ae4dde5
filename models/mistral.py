"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from paddle_moe.models._common import (
    dense_decoder,
    sliding_windows,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    spec = dense_decoder(config)
    return replace(spec, windows=sliding_windows(config, range(spec.layers)))
