"""Llama 2 and 3, and models that share their architecture, such as SmolLM2."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models._common import read_attention, read_decoder


def describe(config: Config) -> DecoderSpec:
    config.require("alibi", False)
    config.require("use_long_sequence_strategies", False)
    attention = read_attention(config, bias=config.flag("attention_bias"))
    return read_decoder(config, attention, mlp_bias=config.flag("mlp_bias"))
