"""Baidu's dense ERNIE 4.5: Llama with interleaved RoPE."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models._common import read_attention, read_decoder


def describe(config: Config) -> DecoderSpec:
    return ernie_decoder(config.with_defaults(num_key_value_heads=2, head_dim=128))


def ernie_decoder(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        rope_theta=5e5, max_position_embeddings=131072, rms_norm_eps=1e-5, tie_word_embeddings=True
    )
    config.require("compression_ratio", 1)
    bias = config.flag("use_bias")
    return read_decoder(config, read_attention(config, bias=bias, interleaved=True), mlp_bias=bias)
