"""Mistral: Llama with a sliding window."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models._common import read_attention, read_decoder, with_sliding_window


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    return with_sliding_window(read_decoder(config, read_attention(config)), config)
