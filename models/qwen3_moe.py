"""Qwen3-MoE: Qwen3 with routed experts."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import qwen2_moe, qwen3
from paddle_moe.models._common import layer_count


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, num_experts_per_tok=8)
    spec = qwen3.qwen3_decoder(config, range(layer_count(config)))
    return spec.with_layers(qwen2_moe.moe_layers(config), feed_forward=qwen2_moe.read_moe(config))
