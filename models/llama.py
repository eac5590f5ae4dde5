"""Llama 2 and 3, and models that share their architecture, such as SmolLM2."""

from dataclasses import replace

from paddle_moe.models._common import dense_decoder

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec


def describe(config: Config) -> DecoderSpec:
    config.require("alibi", False)
    config.require("use_long_sequence_strategies", False)
    bias = config.flag("attention_bias")
    return replace(
        dense_decoder(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias")
    )
