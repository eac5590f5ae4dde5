"""Qwen3-MoE: Qwen3 with routed experts."""

from dataclasses import replace

from paddle_moe.models import (
    qwen2_moe,
    qwen3,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, num_experts_per_tok=8)
    spec = qwen3.qwen3_decoder(config, range(config.count("num_hidden_layers")))
    return replace(spec, experts=qwen2_moe.routed_experts(config))
