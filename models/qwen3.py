"""Qwen3: Qwen2 with a norm of each query and key head instead of the biases."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import qwen2


def describe(config: Config) -> DecoderSpec:
    return qwen3_decoder(config.with_defaults(head_dim=128), qwen2.late_layers(config))


def qwen3_decoder(config: Config, windowed_layers: range) -> DecoderSpec:
    spec, bias = qwen2.qwen_decoder(config, windowed_layers), config.flag("attention_bias")
    return spec.with_mixers(qk_norm="each head", qkv_bias=bias, output_bias=bias)
